import pytest

from hal_engine import Overlay
from hal_engine.core.prompt import Prompt, build_prompt


def test_sections_come_in_order_with_changing_text_last():
    positions = ["end", "after_tools", "after_context", "after_identity", "start"]
    overlays = [Overlay("clock", "start", stable=False), *(Overlay(name, name) for name in positions)]
    built = build_prompt(
        Prompt("who", "where", "how", "Tools:", overlays, language="Welsh"), {"f": "Use it."}
    )
    assert built.text.split("\n\n") == [
        *("start", "who", "after_identity", "where", "after_context", "Tools:\n- f: Use it.", "after_tools"),
        *("how", "Think and answer in Welsh, unless asked for another language.", "end", "clock"),
    ]
    assert built.text[built.stable_chars :] == "\n\nclock"


def test_variables_are_filled_once_and_only_in_the_hosts_text():
    prompt = Prompt("I am {{ name }}.", variables={"name": r"\1 {{key}}", "key": "secret"})
    assert build_prompt(prompt, {}, [Overlay("{{key}}")]).text == "I am \\1 {{key}}.\n\n{{key}}"


def test_a_host_owned_prompt_is_sent_exactly():
    assert build_prompt(Prompt(system=" {{a}}\n"), {"f": "Use it."}, [Overlay("more")]).text == " {{a}}\n"


def test_an_overlay_at_an_unknown_position_is_refused():
    with pytest.raises(ValueError, match="after_tools"):
        Overlay("text", "middle")
