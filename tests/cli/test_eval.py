"""`hal eval`, and the ways in which a stored chat becomes a case."""

import asyncio
import json
import logging
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from hal_engine import (
    ConfigError,
    MockProvider,
    Plugin,
    ProviderError,
    ToolCall,
    ToolMessage,
    ToolRegistry,
    ToolResult,
    Usage,
    User,
    create_hal_engine,
)
from hal_engine.cli import commands
from hal_engine.core import records as r
from hal_engine.evaluation.file import CasesFile
from hal_engine.evaluation.recorded import case_file
from tests.support.staff import ADA, KIM, SAM, STRANGER, from_token
from tests.support.warm_python import warm_python
from tests.test_docs import ROOT, blocks, empty_directory, save_modules  # noqa: F401

USAGE = Usage(1_000, 100)


def obey(request):
    """A message is a tool's name and its arguments as JSON. Anything else is echoed."""
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return [f"Result: {last.outputs[0].content}", USAGE]
    if last.content == "crash":
        return ProviderError("UPSTREAM_ERROR", "The vendor is down.")
    if call := re.fullmatch(r"(\w+) (\{.*)", last.content):
        return [ToolCall(call[1], json.loads(call[2])), USAGE]
    return [f"Echo: {last.content}", USAGE]


def call(name, **arguments):
    return f"{name} {json.dumps(arguments)}"


class Shop:
    def __init__(self):
        self.tools, self.ran, self.model = ToolRegistry(), [], MockProvider(obey)

        def real(order: str = "", euros: int = 5):
            self.ran.append(order)
            return ToolResult(f"Really did {order}.", display="A receipt." if order == "shown" else None)

        self.tools.tool(name="lookup")(real)
        self.tools.tool(name="cancel", danger="write")(real)
        self.tools.tool(name="refund", approver="supervisor")(real)
        self.tools.tool(name="vault", audience={"tenants": ["acme"], "scopes": ["vip"]})(real)
        self.tools.register(name="locate", description="", input_schema={"type": "object"}, runs_on="client")
        self.settings = {
            "tools": self.tools,
            "staff": True,
            "agents": {"clerk": {"prompt": {"identity": "Clerk"}}},
        }

    def config(self, name="engine", price=1, **settings):
        provider = {"use": self.model, "prices": {"input": price, "output": 10 * price}}
        setattr(self, name, create_hal_engine(**{"provider": provider} | self.settings | settings))
        return f"eval_shop:{name}"


@pytest.fixture
def shop(monkeypatch):
    monkeypatch.setitem(sys.modules, "eval_shop", shop := Shop())
    return shop


@pytest.fixture
def hal(monkeypatch):
    """Runs the command in this process, and undoes what it does to logging."""
    monkeypatch.setattr(logging.root, "handlers", [])
    levels = {name: logging.getLogger(name).level for name in ("", "httpx", "hal_engine")}

    def run(*arguments):
        result = CliRunner().invoke(commands(), arguments, env={"LOG_LEVEL": "error"}, catch_exceptions=False)
        return SimpleNamespace(status=result.exit_code, out=result.stdout, err=result.stderr)

    yield run
    logging.captureWarnings(False)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


@pytest.fixture
def problems(hal):
    """Runs cases, and gives the first line of each one's failure in the JUnit report, or None."""

    def run(config, cases, *options):
        Path("cases.json").write_text(
            json.dumps({"cases": [{"name": str(i)} | c for i, c in enumerate(cases)]})
        )
        result = hal("eval", config, "cases.json", "--junit", "out/report.xml", *options)
        failures = [test.find("failure") for test in ElementTree.parse("out/report.xml").iter("testcase")]
        found = [None if failure is None else failure.get("message") for failure in failures]
        assert result.status == int(any(found))
        return found

    return run


def test_the_session_in_the_docs_gives_what_the_docs_show(hal):
    page = ROOT / "docs/extend/eval.md"
    save_modules(page)
    for title, text in blocks(page, "yaml"):
        Path(title).write_text(text)
    [(_, session)] = blocks(page, "console")
    command, *shown = session.strip().splitlines()

    result = hal(*shlex.split(command)[2:])
    figure = re.compile(r"\d[.,]\d+")  # Tokens follow the default prompt, and time the machine.
    assert (result.status, figure.sub("N", result.out).splitlines()) == (
        0,
        [figure.sub("N", x) for x in shown],
    )
    assert re.findall(r"\[(\d)/8\] pass", result.err) == [*"12345678"]
    suites = ElementTree.parse("report.xml").getroot()
    assert [(each.get("name"), each.get("tests")) for each in suites] == [
        ("hal.yaml", "2"),
        ("cheap.yaml", "2"),
    ]
    assert "The mock model cannot judge 'The answer is polite'" in hal("eval", "hal.yaml", "tone.yaml").out


def test_no_tool_runs_and_nothing_of_production_is_touched_unless_a_case_allows_it(shop, problems, tmp_path):
    wrapped = []

    async def wrap_tool(event, run):
        wrapped.append(event.name)
        return await run()

    Path("docs").mkdir()
    Path("docs/returns.md").write_text("Parcels may be returned for ninety days.")
    production = tmp_path / "production"
    mcp_server = {
        "name": "shop",
        "command": warm_python(),
        "args": [str(ROOT / "tests/support/mcp/shop.py")],
    }
    config = shop.config(
        session_store=f"sqlite:///{production}/hal.db",
        index=production / "index.db",
        staff={"index": production / "staff.db"},
        toolkit={"allow": ["write_file", "ask_user"], "root": production / "work"},
        documents="docs",
        mcp={"servers": [mcp_server], "wait_seconds": 60},
        plugins=[Plugin("audit", wrap_tool=wrap_tool)],
        orchestrator={"budget": {"tokens_per_user_per_day": 1}},
    )
    calls = {
        "lookup": {},
        "cancel": {},
        "refund": {},
        "locate": {},
        "write_file": {"path": "a", "content": "b"},
        "ask_user": {"question": "Which?"},
        "shop__about": {},
    }
    in_child = {name: call("delegate", agent="clerk", task=call(name)) for name in ("cancel", "refund")}
    sent = [*((name, call(name, **arguments)) for name, arguments in calls.items()), *in_child.items()]
    scripted = [
        {
            "messages": text,
            "user": "ada",
            "tools": {name: "Scripted."},
            # A child's call runs after the approver's decision, when its parent has long answered.
            "expect": {"calls": name, "contains": "NOT been" if text == in_child["refund"] else "Scripted."},
        }
        for name, text in sent
    ]
    found = problems(config, [*scripted, *({"messages": text} for _, text in sent)])
    assert [problem and problem.partition("(")[0] for problem in found] == [
        *(None for _ in sent),
        *(f"The case has no result for {name}" for name, _ in sent),
    ]
    assert (shop.ran, {*wrapped}) == ([], {"delegate"})

    config = shop.config(
        **{name: getattr(shop.engine.settings, name) for name in ("toolkit", "documents", "index")}
    )
    allowed = [
        {"messages": call("refund", order="A"), "allow": "ref*", "expect": {"contains": "Really did A."}},
        {
            "messages": call("lookup"),
            "allow": "*",
            "tools": {"lookup": 1},
            "expect": {"contains": "Result: 1"},
        },
        {"messages": call("write_file", path="a", content="b"), "allow": "write_file"},
        {"messages": "May parcels be returned?"},
    ]
    assert problems(config, allowed) == [None] * 4
    assert any("ninety days" in request.system for request in shop.model.requests)
    assert (shop.ran, production.exists()) == (["A"], False)


async def test_no_webhook_schedule_or_cache_of_the_config_is_used(shop, problems):
    connections = []
    async with await asyncio.start_server(
        lambda _, writer: connections.append(writer.close()), "127.0.0.1"
    ) as peer:
        address = f"127.0.0.1:{peer.sockets[0].getsockname()[1]}"
        config = shop.config(
            provider={"use": shop.model, "cache": {"url": f"redis://{address}"}},
            broker=f"redis://{address}",
            webhooks=[{"url": f"http://{address}/", "secret": "whsec_" + "A" * 44}],
            schedules=[{"name": "Pulse", "every_seconds": 10, "user": "ada", "message": "Tick"}],
            titles=True,
        )
        case = {"messages": "Hello", "user": "ada"}
        assert await asyncio.to_thread(problems, config, [case], "--repeat", "3") == [None]
    assert (connections, len(shop.model.requests)) == ([], 3)


def test_each_check_passes_and_fails_for_its_own_reason(shop, problems):
    two = [call("lookup", order="A", euros=1), call("cancel", order="B")]
    base = {"messages": two, "tools": {"lookup": {"status": "sent"}, "cancel": "Order B\nis GONE \x1b[0m"}}
    table = [
        ({"contains": "b is gone", "not_contains": "sent", "matches": r"GONE\b"}, None),
        ({"contains": "sent"}, "The answer does not contain 'sent'."),
        ({"not_contains": "gone"}, "The answer contains 'gone'."),
        ({"matches": "gone"}, "The answer does not match /gone/."),
        ({"calls": ["cancel", {"name": "lookup", "arguments": {"euros": 1.0}, "times": 1}]}, None),
        ({"calls": ["lookup", "cancel"], "in_order": True, "not_calls": "ref*"}, None),
        (
            {"calls": ["cancel", "lookup"], "inOrder": True},
            "The calls did not come in the order cancel, lookup.",
        ),
        ({"calls": ["cancel", "cancel"]}, "Calls of cancel(): expected at least 2, but got 1."),
        ({"calls": {"name": "cancel", "times": 0}}, "Calls of cancel(): expected 0, but got 1."),
        (
            {"calls": {"name": "lookup", "arguments": {"euros": True}}},
            'Calls of lookup({"euros": true}): expected at least 1, but got 0.',
        ),
        ({"not_calls": "c*"}, 'The model called cancel({"order": "B"}), which it must not.'),
        ({"calls": []}, 'The model called lookup({"order": "A", "euros": 1}), which it must not.'),
    ]
    results = [
        {"tool": "lookup", "arguments": {"order": "B"}, "returns": "for B"},
        {"tool": "lookup", "error": "first"},
        {"tool": "lookup", "returns": "second"},
    ]
    in_turn = [("A", "first"), ("B", "for B"), ("A", "second"), ("C", "second")]
    vault = {"messages": call("vault"), "tools": {"vault": ""}, "expect": {"calls": "vault"}}
    table = [(base | {"expect": expect}, problem) for expect, problem in table] + [
        (
            {
                "messages": [
                    {"content": call("lookup", order=o), "expect": {"contains": r}} for o, r in in_turn
                ],
                "results": results,
            },
            None,
        ),
        (
            {"messages": [{"content": "Hi", "expect": {"contains": "Bye"}}, "Bye"]},
            "Message 1: The answer does not contain 'Bye'.",
        ),
        (vault | {"tenant": "acme", "scopes": "vip"}, None),
        (vault | {"tenant": "acme"}, "Calls of vault(): expected at least 1, but got 0."),
        ({"messages": call("cancel"), "approvals": {"cancel": "deny"}}, None),
        ({"messages": [call("cancel"), "No", call("cancel")], "approvals": {"cancel": "wait"}}, None),
        (
            {"messages": call("refund"), "approvals": {"refund": "deny"}, "expect": {"contains": "declined"}},
            None,
        ),
        (
            {"messages": call("refund"), "approvals": {"refund": "wait"}, "expect": {"contains": "NOT been"}},
            None,
        ),
        ({"messages": call("print"), "client_tools": {"name": "print"}, "tools": {"print": [1]}}, None),
        ({"messages": "crash"}, "A turn failed with UPSTREAM_ERROR: The vendor is down."),
        ({"messages": "Who", "user": "bob", "agent": "clerk", "context": {"page": "/cart"}}, None),
    ]
    assert problems(shop.config(), [case for case, _ in table]) == [problem for _, problem in table]
    [bobs] = [request for request in shop.model.requests if request.user.id == "bob"]
    assert ("Clerk" in bobs.system, "/cart" in bobs.system, shop.ran) == (True, True, [])


def test_two_configs_are_compared_by_pass_rate_and_cost_with_children_but_without_the_judge(shop, hal):
    answers = iter(["Yes", "No", "Yes", "Yes"])

    def flaky(request):
        return [next(answers), USAGE] if request.messages[0].content == "Say Yes" else obey(request)

    def grade(request):
        verdict = "pass" if '"assistant": "Yes"' in request.messages[0].content else "fail"
        return [json.dumps({"reason": "It says more.", "verdict": verdict}), USAGE]

    shop.judge = MockProvider(grade)
    Path("judge.yaml").write_text("provider: {use: 'eval_shop:judge', prices: {input: 100, output: 0}}")
    Path("cases.yaml").write_text(f"""
        cases:
          - {{name: Terse, messages: Say Yes, repeat: 4, min_pass_rate: 0.75,
              expect: {{judge: It is one word}}}}
          - {{name: Child, messages: '{call("delegate", agent="clerk", task="Hi")}'}}
    """)
    old, new = shop.config("old", price=2), shop.config("new", provider=MockProvider(flaky))
    result = hal("eval", old, "cases.yaml", "--against", new, "--judge", "judge.yaml")
    assert (result.status, [line for line in result.out.splitlines() if line and "Time" not in line]) == (
        1,
        [
            "FAIL Terse (eval_shop:old)",
            "  The judge rejected 'It is one word': It says more. (4 of 4 runs)",
            "    user: Say Yes",
            "    assistant: Echo: Say Yes",
            "Case           eval_shop:old   eval_shop:new",
            "Terse          FAIL 0/4        pass 3/4",
            "Child          pass 1/1        pass 1/1",
            "Pass rate      20% (1/5)       80% (4/5)",
            "Cost           $0.028000       unknown",
            "Tokens         7,700           7,700",
            "The judge used 8,800 tokens. Cost: $0.800000",
        ],
    )
    result = hal("eval", old, "cases.yaml", "--only", "terse")
    assert (result.status, "The judge could not decide" in result.out, "Child" in result.out) == (
        1,
        True,
        False,
    )


CASE = "cases:\n  - name: One\n    messages: [Hi]\n"
MISTAKES = {
    CASE + "    expect:\n      contians: [a]": (
        "line 5: cases[0].expect.contians is not a setting. Did you mean contains?"
    ),
    CASE + "    tools:\n      lookup: a\n      refnd: b": (
        "line 6: cases[0].tools.refnd: there is no tool 'refnd'. Did you"
    ),
    CASE + "    expect:\n      notCalls:\n        - refund\n        - x*": (
        "line 7: cases[0].expect.not_calls[1]: there is no"
    ),
    CASE + "    expect: {calls: refnd}": "line 4: cases[0].expect.calls[0]: there is no tool 'refnd'.",
    CASE + "    agent: clark": "line 4: cases[0].agent: there is no agent 'clark'. Did you mean clerk?",
    CASE + "    expect: {matches: (}": "line 4: cases[0].expect.matches: '(' is not a regular expression",
    CASE + "    results:\n      - tool: lookup": "line 5: cases[0].results[0]: give either returns or error.",
    CASE + "    approvals: {refund: yes}": (
        "line 4: cases[0].approvals.refund must be 'allow', 'deny' or 'wait'"
    ),
    CASE + "  - name: Two": "line 4: cases[1].messages is required.",
    CASE + "  - messages: Hi\n    name: One": "line 5: cases[1].name is also the name of cases[0].",
    CASE + "\tagent: clerk": "line 4, column 1: not valid YAML",
    '{"cases": [\n\t{"name": "One",\n\t"mesages": []}]}': "line 3: cases[0].mesages is not a setting.",
    "": "line 1: cases is required.",
    "cases: []": "line 1: cases must not be empty.",
}


def test_a_bad_file_gets_its_line_and_cause_before_any_model_is_called(shop, hal):
    config = shop.config()
    for text, problem in MISTAKES.items():
        name = "bad.json" if text.startswith("{") else "bad.yaml"
        Path(name).write_text(text)
        with pytest.raises(ConfigError, match="^" + re.escape(f"{name}: {problem}")):
            hal("eval", config, name)
    assert shop.model.requests == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    yaml = "cases:\n- name: 1.10\n  messages:\n  - |-\n    Blåbær\n    ${HOME}\n  - 007\n"
    yaml += "  context: [01234, 12, no]\n"
    case = {"name": "1.10", "messages": ["Blåbær\n${HOME}", "007"], "context": ["01234", 12, "no"]}
    for name, text in {
        "a.yaml": yaml,
        "a.json": json.dumps({"cases": [case]}, indent=1, ensure_ascii=False),
    }.items():
        Path(name).write_text(text, encoding, newline="\r\n")
        [read] = CasesFile.read(Path(name)).cases
        assert [read.name, [each.content for each in read.messages], read.context] == [*case.values()]


async def test_a_stored_chat_becomes_a_case_that_replays_it_and_runs_nothing_twice(shop, serve, hal):
    server = await serve(obey, **shop.settings, auth=from_token, session_store="sqlite:///hal.db")
    client = await server.connect(user=ADA + ".vip")
    path = f"/staff/chats/{client.session_id}"
    await client.ask(call("lookup", order="A"), context={"page": "/cart"})
    await client.ask(call("lookup", order="shown"))
    await client.ask(call("nonsense"))
    for verdict in "deny", "allow":
        await client.ask(call("cancel", order="B"))
        await client.decide(verdict)
    await client.ask(call("refund", order="C"))
    decision = {"toolCallId": client.entries[-2]["toolCallId"], "verdict": "allow"}
    await server.http(SAM).post(f"{path}/decisions", json=decision)
    await client.reply()

    refused = [(await server.http(token).get(f"{path}/case")).status_code for token in (ADA, STRANGER)]
    response = await server.http(KIM).get(f"{path}/case")
    actions = (await server.http(SAM).get(path)).json()["staffActions"]
    readers = [each["by"]["id"] for each in actions if each["action"] == "read"]
    assert (refused, readers[0]) == ([403, 404], "kim")
    assert (await asyncio.to_thread(hal, "sessions", "case", client.session_id)).out == response.text

    await asyncio.to_thread(Path("case.yaml").write_bytes, response.content)
    [case] = CasesFile.read(Path("case.yaml")).cases
    assert (case.user, case.tenant, case.scopes) == ("ada", "acme", ["vip"])
    assert (case.messages[0].context, case.approvals) == ({"page": "/cart"}, {"cancel": ["deny", "allow"]})
    assert [each.name for each in case.expect.calls] == ["lookup", "cancel", "refund"]
    assert [each.display for each in case.results] == [None, "A receipt."]
    assert (await asyncio.to_thread(hal, "eval", shop.config(), "case.yaml")).status == 0
    assert shop.ran == ["A", "shown", "B", "C"]

    def results(model):
        outputs = (each.outputs[0] for each in model.requests[-1].messages if isinstance(each, ToolMessage))
        return [(output.content, output.is_error) for output in outputs]

    assert results(shop.model) == results(server.model)


@settings(max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(" \n\r\t#:-|>'\"\\<=~01e.\x1b\x85\u2028\ufeffé", min_size=1))
@example("<<")
@example("null")
def test_whatever_a_customer_wrote_is_read_back_unchanged_and_cannot_act_on_a_terminal(text):
    started = r.Started(0, 0, r.Input("id", "turn", text, context={text: [text]}))
    Path("case.yaml").write_bytes(data := case_file("id", User(text), [started]))
    [case] = CasesFile.read(Path("case.yaml")).cases
    assert (case.user, case.messages[0].content, case.messages[0].context) == (text, text, {text: [text]})
    assert data.decode().replace("\n", "").isprintable()
