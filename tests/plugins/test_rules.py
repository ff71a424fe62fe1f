from pathlib import Path

import pytest

from hal_engine import ConfigError, MockProvider, User, create_hal_engine
from hal_engine.factory import build_engine
from hal_engine.settings import load_config


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))


async def prompts(config, *messages):
    """The stable and the changing part of the prompt, for each message in a chat of its own."""
    write("app/hal.yaml", config)
    model = MockProvider()
    async with build_engine(load_config("app/hal.yaml").model_copy(update={"provider": model})) as engine:
        for message in messages:
            await (await engine.create_session(User("ada"))).run_turn(message)
    return [(each.system[: each.stable_chars], each.system[each.stable_chars :]) for each in model.requests]


async def test_rules_are_always_in_the_stable_part_or_come_when_relevant():
    write("app/règles/a.MD", "Quote prices in €.\r\nBe brief.\r\n", "cp1252")
    write("app/règles/b.txt", "Sign as Zoë.", "utf-16")
    write("app/règles/.draft.md", "Shout.")
    write("app/cases.md", "# Refunds\nAsk for the receipt.\n# Batteries\nWarn of fire.", "utf-8-sig")
    config = "rules: [Never guess., 请用中文回答, règles/, {path: cases.md, when: relevant}]"
    (stable, refund), (same, nothing) = await prompts(config, "I want a refund", "Hello")
    assert stable == same
    assert stable.endswith("Never guess.\n\n请用中文回答\n\nQuote prices in €.\nBe brief.\n\nSign as Zoë.")
    assert refund.endswith("apply.\n\nRefunds\nAsk for the receipt.")
    assert nothing == ""

    write("app/cases.md", "# Refunds\nAsk for the order number.")
    [(_, refund)] = await prompts(config, "I want a refund")
    assert "order number" in refund
    assert "receipt" not in refund


async def test_project_files_are_read_once_each_from_the_repository_root_down():
    write("AGENTS.md", "Outside.")
    write("app/.git/HEAD", "")
    write("app/AGENTS.md", "Root.")
    write("app/CLAUDE.md", "Root.")
    write("app/web/Agents.MD", "Web.")
    write("app/api/AGENTS.md", "Api.")
    [(stable, _)] = await prompts("rules: {project: web}", "Hi")
    assert stable.endswith("rules.\n\nRoot.\n\nWeb.")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("house rules.md", "cannot read house rules.md: No such file"),
        ("binary.md", "not text"),
        ({"project": "missing"}, "not a folder"),
        ([{"text": "Be kind.", "path": "a.md"}], "either text or path"),
        ({"sources": ["Be kind."], "max_always_chars": 5}, "have 8 characters"),
    ],
)
async def test_a_rule_that_cannot_be_used_fails_at_start_up(rules, cause):
    write("binary.md", "\0")
    with pytest.raises(ConfigError, match=cause):
        async with create_hal_engine(rules=rules):
            pass
