from pathlib import Path

import hal_engine
import hal_engine.testing
from tests.compatibility.surface import RECORDED, surface


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    now, recorded = surface(), set(RECORDED.read_text().splitlines())
    # A required argument that has become optional breaks no program.
    recorded -= {"call ToolRegistry.register(name, description, input_schema, handler)"}
    assert sorted(recorded - now) == [], "Programs may rely on these. Put them back."
    assert sorted(now - recorded) == [], "If these are meant to last: python -m tests.compatibility.surface"


def test_the_docs_list_every_public_name():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [
        name for name in (*hal_engine.__all__, *hal_engine.testing.__all__) if f"`{name}`" not in page
    ] == []
