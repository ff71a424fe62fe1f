import shutil
import subprocess
from pathlib import Path

import pytest

from hal_engine import ConfigError, MockProvider, Plugin, ToolCall, User, create_hal_engine
from tests.support.ports import free_port
from tests.support.programs import need

TOOLS = '''
from hal_engine import ToolRegistry

tools = ToolRegistry()
open("imported", "w").close()

@tools.tool
def double(number: int) -> int:
    """Double a number."""
    return 2 * number
'''


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(folder, description="Write a quote.", body="Add the parts.", encoding="utf-8", files=()):
    Path(folder).mkdir(parents=True, exist_ok=True)
    text = f"---\r\nname: {Path(folder).name}\r\ndescription: {description}\r\n---\r\n{body}\r\n"
    Path(folder, "SKILL.md").write_bytes(text.encode(encoding))
    for name, content in dict(files).items():
        Path(folder, name).write_text(content)


def load(name, file=""):
    return ToolCall("load_skill", {"name": name, "file": file})


async def use(skills, *calls, message="Hi"):
    """The model's first request, and the result of each call."""
    model = MockProvider([list(calls), "Done."] if calls else ["Done."])
    async with create_hal_engine(provider=model, skills=skills) as engine:
        await (await engine.create_session(User("ada"))).run_turn(message)
    outputs = model.requests[-1].messages[-1].outputs if calls else []
    return model.requests[0], [output.content for output in outputs]


async def test_skills_are_listed_briefly_and_loaded_with_their_files_and_tools(caplog):
    pack("skills/quote", files={"rates.md": "Chain: 38", "tools.py": TOOLS}, encoding="utf-16")
    pack("skills/more/404", "Find a café.", "Look around.", encoding="cp1252")
    pack("skills/broken", "")
    calls = load("quote"), load("quote", "./rates.md"), ToolCall("double", {"number": 21}), load("404")
    request, results = await use("skills", *calls)
    assert request.system[: request.stable_chars].endswith("- 404: Find a café.\n- quote: Write a quote.")
    assert "Add the parts" not in request.system
    assert results == [
        "Add the parts.\n\nIts files: rates.md\n\nIts tools: double",
        "Chain: 38",
        "42",
        "Look around.",
    ]
    assert "broken/SKILL.md: its front matter needs a description" in caplog.text


async def test_nothing_hidden_or_outside_a_pack_can_be_read(tmp_path):
    pack("quote", files={".env": "private"})
    pack("other", files={"notes.md": "private"})
    (tmp_path / "quote/link.md").symlink_to("../other/notes.md")
    (tmp_path / "quote/door").symlink_to("../other")
    names = ["../other/notes.md", str(tmp_path / "other/notes.md"), "link.md", "door/notes.md", ".env", "\0"]
    _, results = await use("quote", load("quote"), load("../other"), *(load("quote", name) for name in names))
    assert results[0] == "Add the parts."
    assert "no such skill" in results[1]
    assert results[2:] == ["Cannot read that file: the skill has no such file."] * len(names)


async def test_among_many_skills_only_the_relevant_are_listed():
    for number in range(25):
        pack(f"skills/filler{number}", f"Handle form {number}.")
    pack("skills/wheels", "Straighten a buckled rim.")
    request, _ = await use("skills", message="My rim is buckled")
    assert request.system[request.stable_chars :].endswith("first.\n- wheels: Straighten a buckled rim.")
    assert "filler" not in request.system


async def test_git_packs_follow_their_ref_run_no_code_unasked_and_outlast_an_outage(tmp_path, monkeypatch):
    def git(*arguments):
        command = [need("git"), "-C", "origin", "-c", "user.name=A", "-c", "user.email=a@example.test"]
        return subprocess.check_output([*command, *arguments], text=True).strip()

    def publish(body):
        pack("origin/packs/quote", body=body, files={"tools.py": TOOLS})
        git("init", "--quiet")
        git("add", ".")
        git("commit", "--quiet", "--message", body)
        return git("rev-parse", "HEAD")

    async def loaded(**source):
        sources = [{"git": (tmp_path / "origin").as_uri(), "folder": "packs", **source}]
        return (await use({"sources": sources, "cache": "cache"}, load("quote")))[1][0]

    (hook := tmp_path / "post-checkout").write_text(f"#!/bin/sh\ntouch {tmp_path}/hooked\n")
    hook.chmod(0o755)
    (tmp_path / "gitconfig").write_text(f"[core]\nhooksPath = {tmp_path}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    first = publish("One.")
    git("tag", "--annotate", "--message", "v1", "v1")
    assert await loaded() == "One."
    publish("Two.")
    found = [await loaded(), await loaded(), await loaded(ref="v1"), await loaded(ref=first)]
    assert found == ["Two.", "Two.", "One.", "One."]
    assert not {"imported", "hooked"} & {path.name for path in tmp_path.iterdir()}
    with pytest.raises(ConfigError, match="cannot fetch v9"):
        await loaded(ref="v9")
    shutil.rmtree("origin")
    assert await loaded(run_code=True) == "Two.\n\nIts tools: double"


async def test_a_failed_fetch_does_not_show_the_credential(monkeypatch):
    need("git")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(ConfigError, match=r"cannot fetch HEAD of http://127\.0\.0\.1") as failure:
        await use({"sources": [f"http://ada:hunter2@127.0.0.1:{free_port()}/a.git"], "cache": "cache"})
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("skills", "cause"),
    [
        ("missing", "cannot read missing"),
        ("empty", "holds no SKILL.md"),
        (["a", "b"], "both named quote"),
        (["a", "clash"], "tool double, a name already in use"),
        ("faulty", "tools.py:1: ZeroDivisionError"),
        ([{"git": "/skills.git", "ref": "--all"}], "ref must be"),
        ([{"git": "/skills.git", "folder": "../.."}], "inside the repository"),
    ],
)
async def test_a_bad_source_fails_at_start_up(tmp_path, skills, cause):
    (tmp_path / "empty").mkdir()
    for folder, code in {"a/quote": TOOLS, "b/quote": TOOLS, "clash": TOOLS, "faulty": "1 / 0"}.items():
        pack(folder, files={"tools.py": code})
    with pytest.raises(ConfigError, match=cause):
        await use(skills)


async def test_front_matter_is_read_as_its_author_meant_it(tmp_path):
    meant = {
        "description: Set up: hooks and more": "Set up: hooks and more",
        "description: Fix ticket #12 and others": "Fix ticket #12 and others",
        "description: [beta] Use it\n  when: asked\nlicense: MIT": "[beta] Use it when: asked",
        'description: "Quoted" words, and more': '"Quoted" words, and more',
        'description: "Fix #12: now" # A comment': "Fix #12: now",
        "description: >-\n  Fix #12\n\n  at once\nargument-hint: [a] or [b]": "Fix #12 at once",
        "Description:\t`git` help": "`git` help",
        "metadata:\n  description: inner\ndescription: Outer: yes": "Outer: yes",
    }
    for number, fields in enumerate(meant):
        (tmp_path / f"skills/{number}").mkdir(parents=True)
        name = f"name: {number} # A comment\n" if number % 2 else ""
        (tmp_path / f"skills/{number}/SKILL.md").write_text(f"---\n{name}{fields}\n---\nDo it.")
    request, _ = await use("skills")
    assert request.system.splitlines()[-len(meant) :] == [
        f"- {number}: {description}" for number, description in enumerate(meant.values())
    ]


async def test_a_turn_can_narrow_its_skills_and_so_their_tools():
    pack("skills/quote", files={"tools.py": TOOLS})
    pack("skills/route", "Plan a route.", "Go north.")
    model = MockProvider([[load("quote"), ToolCall("double", {"number": 2}), load("route")], "Done."])
    async with create_hal_engine(provider=model, skills="skills") as engine:
        result = await (await engine.create_session(User("ada"))).run_turn("Hi", skills=["route"])
    assert [call.status for call in result.tool_calls] == ["failed", "failed", "done"]
    assert model.requests[0].system.endswith("first.\n- route: Plan a route.")


async def test_skills_come_from_an_installed_package_and_with_a_plugin(tmp_path, monkeypatch):
    pack("site/acme_support/skills/quote", files={"tools.py": TOOLS})
    (tmp_path / "site/acme_support/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "site")
    installed = [{"package": "acme_support", "folder": "skills"}]
    assert (await use(installed, ToolCall("double", {"number": 4})))[1] == ["8"]
    with pytest.raises(ConfigError, match="no package acme_suport is installed"):
        await use([{"package": "acme_suport"}])

    pack("brought/refund", "Refund an order.", "Ask why.")
    plugin = Plugin("shop", skills="brought")
    for skills in (None, installed):
        model = MockProvider([load("refund"), "Done."])
        async with create_hal_engine(provider=model, plugins=[plugin], skills=skills) as engine:
            result = await (await engine.create_session(User("ada"))).run_turn("Hi")
        assert result.tool_calls[0].result == "Ask why."
        assert ("- quote:" in model.requests[0].system) == bool(skills)
    with pytest.raises(ConfigError, match="top-level plugins"):
        create_hal_engine(agents={"clerk": {"plugins": [plugin]}})
