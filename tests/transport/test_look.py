"""The page's name, logo, colour and texts."""

import json
import re

import pytest

from hal_engine import ConfigError, create_hal_engine
from tests.support.process import ROOT

LANGUAGES = ROOT / "src/hal_engine/transport/ui/languages"


def test_every_language_has_every_text_with_the_same_placeholders():
    def placeholders(path):
        return {key: {*re.findall(r"\{\w+\}", text)} for key, text in json.loads(path.read_bytes()).items()}

    for path in LANGUAGES.glob("*.json"):
        assert placeholders(path) == placeholders(LANGUAGES / "en.json"), path.name


async def test_anyone_gets_the_look_in_the_first_language_that_has_texts(serve, tmp_path):
    (logo := tmp_path / "logo.svg").write_text("<svg/>")
    ui = {"title": "Otter", "logo": logo, "accent": "#fd0", "language": "auto", "strings": {"send": "Los"}}
    http = (await serve(transport={"ui": ui | {"welcome": "Moin"}})).http(None)
    look = (await http.get("/ui/api/look", params={"preferred": ",xx,de-CH,ar"})).json()
    assert (look["title"], look["language"], look["direction"]) == ("Otter", "de", "ltr")
    assert (look["accent"], look["onAccent"]) == ("#ffdd00", "#000")
    assert [look["strings"][key] for key in ("send", "welcome", "cancel")] == ["Los", "Moin", "Abbrechen"]
    served = await http.get("/ui/api/logo")
    assert (served.text, served.headers["content-type"]) == ("<svg/>", "image/svg+xml")
    assert "default-src 'none'" in served.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("ui", "cause"),
    [
        ({"accent": None}, "with the quotes"),
        ({"logo": "https://example.com/logo.png"}, "the path of a file"),
        ({"logo": "missing.png"}, "is not a file"),
        ({"language": "German"}, "a language tag"),
        ({"language": "he"}, "no texts for he"),
        ({"strings": {"placeholdr": "Ask"}}, r"Did you mean placeholder\?"),
        ({"strings": {"held": "{who} is here"}}, "has no {who}"),
        ({"titel": "Otter"}, "titel"),
    ],
)
def test_a_look_that_cannot_be_shown_is_refused_with_its_cause(ui, cause):
    with pytest.raises(ConfigError, match=cause) as refused:
        create_hal_engine(auth={"guests": True}, transport={"ui": ui})
    assert "boolean" not in str(refused.value)
