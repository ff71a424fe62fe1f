import re
from dataclasses import fields
from pathlib import Path

from hal_engine import Audience, ProviderSettings
from hal_engine.config.annotations import Expected
from hal_engine.core.hooks import Hooks
from hal_engine.settings import Settings

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


def settings_under(section, key="", seen=()):
    for name, field in section.model_fields.items():
        yield f"{key}{name}", field
        expected = Expected(field.annotation)
        inner = expected.section or (expected.item and expected.item.section)
        is_listed_above = inner is ProviderSettings and key
        if inner and inner not in (*seen, section, Audience) and not is_listed_above:
            yield from settings_under(inner, f"{key}{name}.", (*seen, section))


def documented():
    """Each row's full key, from the heading above it, with the text of its default."""
    rows, prefix = {}, ""
    for line in PAGE.read_text().splitlines():
        if heading := re.fullmatch(r"## (?:`(.+)`|.+)", line):
            prefix = f"{heading[1]}." if heading[1] else ""
        elif row := re.match(r"\| `([\w.\[\]]+)` \|(.*?)\|", line):
            rows[prefix + row[1].replace("[]", "")] = row[2].strip()
    return rows


def test_the_page_lists_every_setting_and_no_other():
    assert set(documented()) == set(dict(settings_under(Settings)))


def test_the_page_gives_the_real_defaults():
    rows = documented()
    for key, field in settings_under(Settings):
        if isinstance(field.default, bool):
            assert rows[key] == f"`{str(field.default).lower()}`", key
        elif isinstance(field.default, int | float):
            assert float(rows[key].replace(",", "")) == field.default, key
        elif isinstance(field.default, str) and field.default:
            assert rows[key] == f"`{field.default}`", key


def test_the_page_names_every_hook():
    assert [hook.name for hook in fields(Hooks) if f"`{hook.name}`" not in PAGE.read_text()] == []
