import asyncio
import os
import re
import shutil
import signal
from contextlib import AsyncExitStack

import pexpect
import pyte
import pytest
from rich.console import Console

from hal_engine import MockProvider, ToolContext, ToolRegistry
from hal_engine.cli.chat.markdown import Blocks
from hal_engine.cli.chat.server import Address, parse_link
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.messages import Thinking, ToolCall
from tests.support import staff
from tests.support.process import ROOT
from tests.support.server import Server, eventually
from tests.support.warm_python import warm_python

HOSTILE = "\x1b]0;title\x07\x9b2J\x1b[41m\x08[/bold][red]x"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J\x1b[41m\x08[/bold][red]x"


class Tty:
    """The command under a pty, with an emulator that shows what its user would see."""

    def __init__(self, directory, *arguments):
        self.raw = ""
        self._screen = pyte.HistoryScreen(100, 16, history=10_000)
        self._stream = pyte.Stream(self._screen)
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.child = pexpect.spawn(
            warm_python(),
            ["-m", "hal_engine", "chat", *arguments],
            cwd=directory,
            env=environment | {"TERM": "xterm-256color"},
            dimensions=(16, 100),
            encoding="utf-8",
        )
        self.child.delaybeforesend = None
        self._screen.write_process_input = self.child.send

    @property
    def text(self):
        try:
            while True:
                self.raw += (data := self.child.read_nonblocking(65536, 0))
                self._stream.feed(data)
        except (pexpect.TIMEOUT, pexpect.EOF):
            gone = ["".join(line[x].data for x in range(100)) for line in self._screen.history.top]
            return "\n".join(line.rstrip() for line in [*gone, *self._screen.display]).rstrip()

    async def shows(self, pattern):
        try:
            return await eventually(lambda: re.search(pattern, self.text, re.DOTALL), 30)
        except TimeoutError:
            pytest.fail(f"{pattern!r} is not in:\n{self.text}")

    async def type(self, keys, at=r"\n>$"):
        await self.shows(at)
        self.child.send(keys)

    async def leave(self):
        await self.type("\x04")
        session_id = (await self.shows(r"--session (\S+)"))[1]
        await eventually(lambda: not self.child.isalive())
        assert self.child.exitstatus == 0
        return session_id


@pytest.fixture
async def tty(tmp_path):
    async with AsyncExitStack() as stack:

        def start(*arguments):
            terminal = Tty(tmp_path, *arguments)
            stack.callback(terminal.child.close, force=True)
            return terminal

        yield start


@pytest.fixture
def piped(tmp_path):
    async def run(message, *arguments, interrupt=None, **variables):
        process = await asyncio.create_subprocess_exec(
            *(warm_python(), "-m", "hal_engine", "chat", *arguments),
            cwd=tmp_path,
            env=os.environ | variables,
            **dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE),
        )
        output = asyncio.create_task(process.communicate(message))
        if interrupt:
            await interrupt.wait()
            process.send_signal(signal.SIGINT)
        out, err = await output
        return process.returncode, out.decode(), err.decode()

    return run


def refunds(made):
    tools = ToolRegistry()

    @tools.tool(needs_approval=True)
    async def refund(order: str, context: ToolContext) -> str:
        """Refund an order."""
        context.progress(f"half way {HOSTILE}")
        await made.put(order)
        await made.join()
        return "Refunded."

    return tools


def link(server):
    return f"{server.url}/ui/#token=ada"


async def test_a_config_answers_a_pipe_and_the_chat_resumes_on_a_terminal(tmp_path, piped, tty):
    (tmp_path / "hal.yaml").write_text("tools: shop:tools\nauth: {tokens: [{token: secret, user: ada}]}")
    (tmp_path / "shop.py").write_text(
        "from hal_engine import ToolRegistry\n"
        "tools = ToolRegistry()\n"
        "@tools.tool\n"
        "def weather() -> str:\n"
        "    'The weather.'\n"
        f"    print({HOSTILE!r})\n"
        "    return 'rain'\n"
    )
    status, out, err = await piped("\ufeffweather\r\nplease\r\n".encode(), "hal.yaml")
    assert (status, out) == (0, "`weather` says: rain\n")
    assert err.startswith(f"{SPELT_OUT}\n● weather done\n")

    terminal = tty("hal.yaml", "--session", err.split()[-1])
    await terminal.shows(r"> weather\nplease\n.*weather done\n\nweather says: rain")
    await terminal.type("\x1b[200~one\rtwo\x1b[201~\r")
    await terminal.type("\x1b[A\r", at=r"You said: one two.*\n>$")
    await terminal.shows(r"You said: one two.*You said: one two")
    assert await terminal.leave() == err.split()[-1]


async def test_approvals_questions_stops_and_errors_on_a_terminal(serve, tty):
    made, typed = asyncio.Queue(), asyncio.Event()
    question = {"question": HOSTILE, "options": ["Red", HOSTILE, "Blue"], "multiple": True}
    links = " [a](http://a.test/\x1b[41m) <http://a.test/%1B%5B41m%07> &#12;&#x202e; <b>kept</b>"
    script = [
        [Thinking("Pondering"), typed, ToolCall("refund", {"order": "A1"})],
        ToolCall("refund", {"order": HOSTILE}),
        [ToolCall("refund", {"order": "A3"}), ToolCall(HOSTILE, {})],
        ToolCall("ask_user", question),
        [*HOSTILE, links],
        ["Never ending", asyncio.Event()],
        ProviderError("UPSTREAM_ERROR", f"It broke {HOSTILE}"),
    ]
    server = await serve(script, tools=refunds(made), toolkit={"allow": ["ask_user"]})
    terminal = tty(link(server))
    await terminal.type("go\r")
    await terminal.type("y", at="Pondering")
    typed.set()
    await terminal.type("n too dear\r", at=r'"order": "A1".*\[a\]lways:$')
    await terminal.type("a\r", at=r'denied.*"order": "\\u001b.*\[a\]lways:$')
    await terminal.shows(r"running:\s+half\s+way")
    assert await made.get() == HOSTILE
    made.task_done()
    assert await made.get() == "A3"
    made.task_done()
    await terminal.type("1, 3\r", at=r"3\. Blue.*own words:$")
    await terminal.type("es\r", at=r"<b>kept</b>\n\n> y$")
    await terminal.type("\x03", at="Never ending")
    await terminal.type("again\r", at=r"Stopped\.\n\n>$")
    await terminal.shows(re.escape(f"It broke {SPELT_OUT}"))
    await terminal.leave()

    results = [request.messages[-1] for request in server.model.requests]
    assert results[1].outputs[0].content == "The user declined. too dear"
    assert results[4].outputs[0].content == "Red\nBlue"
    assert results[5].content == "yes"
    assert f"2. {SPELT_OUT}" in terminal.text
    assert f"● {SPELT_OUT}" in terminal.text
    assert not re.search("\x1b]|\x1b\\[41m|[\x07\x0c\x9b\u202e]", terminal.raw)


async def test_a_retry_says_what_already_ran_and_a_terminal_that_joins_it_sees_it_end(serve, tty):
    tools, sent = ToolRegistry(), []
    tools.tool(name="mail", description="Send the invoice.")(lambda: sent.append("invoice"))
    down = ProviderError("SERVICE_UNAVAILABLE", "The model is down.")
    server = await serve([ToolCall("mail"), down, down, ToolCall("mail"), "It is sent."], tools=tools)
    tab = await server.connect()
    await tab.ask("Mail Bo")
    assert (await tab.retry()).status == "failed"
    first = tty(link(server), "--session", tab.session_id)
    await first.type("/retry\r", at=r"is down\.\n\n>$")
    await first.shows("already ran")
    second = tty(link(server), "--session", tab.session_id)
    await second.type("n\r", at=r"already ran.*\[a\]lways:$")
    for terminal in first, second:
        await terminal.shows(r"It is sent\.\n\n>$")
    assert (sent, "is down" in second.text) == (["invoice"], False)


async def test_a_tall_answer_survives_restarts_with_nothing_doubled(tmp_path, serve, tty):
    store = f"sqlite:///{tmp_path}/chat.db"
    lines = [f"line_{n}_\n" for n in range(60)]
    start = ["# Title\n\nOpening words\n\n```python\n", *lines[:40]]
    async with Server([[*start, asyncio.Event()]], session_store=store) as first:
        terminal = tty(link(first))
        await terminal.type("go\r")
        await terminal.shows("line_39_")
    await terminal.shows("Reconnecting")

    port = int(first.url.split(":")[2].removesuffix("/hal"))
    script = [[*start, *lines[40:], "```\nThe end"], ["First try\n\nmore\n\n", asyncio.Event()]]
    async with Server(script, session_store=store).engine as second:
        await second.start(port)
        await terminal.type("next\r", at=r"The end.*\n>$")
        assert re.findall(r"line_\d+_\n", terminal.text) == lines
        assert [terminal.text.count(words) for words in ("> go", "Opening words", "withdrawn")] == [1, 1, 0]
        await terminal.shows("more")
    async with Server(["Second try"], session_store=store).engine as third:
        await third.start(port)
        await terminal.shows(r"First try.*withdrawn.*Second try")
        await terminal.leave()


async def test_a_pipe_declines_what_needs_a_person_and_reports_how_the_turn_ended(serve, piped):
    made, begun = asyncio.Queue(), asyncio.Event()

    async def begin():
        begun.set()

    def script(request):
        if len(request.messages) > 1:
            return [Thinking("Hm"), "**So** ", *HOSTILE]
        return {
            "refund": [ToolCall("refund", {"order": "A1"}), ToolCall("ask_user", {"question": "Why?"})],
            "fail": ProviderError("UPSTREAM_ERROR", "It broke."),
            "wait": ["So far", begin, asyncio.Event()],
        }[request.messages[0].content]

    server = await serve(script, tools=refunds(made), toolkit={"allow": ["ask_user"]})
    done, failed, stopped, *refusals = await asyncio.gather(
        piped(b"refund", server.url, HAL_TOKEN="ada"),
        piped(b"fail", link(server)),
        piped(b"wait", link(server), interrupt=begun),
        piped(b"hi", server.url),
        piped(b"hi", link(server), "--session", "gone"),
        piped(b"\xff", link(server)),
    )
    assert done[:2] == (0, f"**So** {SPELT_OUT}\n")
    assert 'refund {"order": "A1"} denied' in done[2]
    assert made.empty()
    assert failed[:2] == (1, "")
    assert failed[2].startswith("It broke.\n")
    assert stopped[:2] == (1, "So far\n")
    for (status, out, err), cause in zip(refusals, ["HAL_TOKEN", "no chat 'gone'", "not UTF-8"], strict=True):
        assert (status, out, len(err.splitlines())) == (1, "", 1)
        assert cause in err


def test_blocks_are_finished_at_the_same_places_however_the_text_arrives():
    blocks = ["Title\n===\n\n", "1. a\n\n   b\n\n2. c\n\n", "```\nx\n\n# y\n```\n", "a|b\n-|-\n1|2\n\n"]
    splitter, rest, found = Blocks(), "", []
    for character in "".join(blocks) + "End\n":
        rest += character
        if length := splitter.finished(rest):
            found.append(rest[:length])
            rest = rest[length:]
    assert found == blocks


def test_only_the_end_of_a_long_block_is_rendered_while_it_grows():
    [code] = Blocks().preview("```python\n" + "\n".join(map(str, range(5000))), 3).parsed
    assert (code.info, code.content.split()) == ("python", ["4997", "4998", "4999"])


def test_a_narrow_table_and_an_image_lose_no_text():
    console = Console(width=40, record=True)
    console.print(Blocks().render(f"a|b\n-|-\n1|{'w' * 90}\n\nSee ![this](p.png)."))
    assert (text := console.export_text()).count("w") == 90
    assert "See !this (p.png)." in text


def test_any_address_of_a_server_leads_to_its_socket():
    for path in ("", "/", "/hal", "/hal/ui/", "/hal/ws"):
        assert parse_link(f"https://a.test{path}", "t") == Address("wss://a.test/hal/ws", "t")
    assert parse_link("http://[::1]:1/ui/#token=own", "t") == Address("ws://[::1]:1/ws", "own")
    for bad in ("ftp://a.test/#token=own", "http://a.test:x/#token=own", "a.test/#token=own"):
        with pytest.raises(ConfigError, match=r"^(?!.*own)Give the server's address"):
            parse_link(bad, "")


async def test_the_example_team_works_indented_and_its_approvals_are_settled(tmp_path, piped, tty):
    config = str(shutil.copy(ROOT / "example/agents.yaml", tmp_path))
    message = (ROOT / "example/agents.yaml").read_text().partition("#   Ask")[2].partition(" and ask")[0]
    status, _, err = await piped(f"Ask{message}".encode(), config)
    assert status == 0
    assert re.search(r"● delegate .*writer.* done\n  ● write_file .* denied\n", err)

    terminal = tty(config, "--session", err.split()[-1])
    await terminal.shows(r"\n  writer> write .*denied\n")
    await terminal.type(f"Ask{message}\r")
    await terminal.type("y\r", at=r"writer: write_file needs your approval.*\[a\]lways:$")
    await terminal.shows(r"\n  ● write_file [^\n]* done\n  write_file says")
    assert [file.read_text() for file in tmp_path.rglob("motto.txt")] == ["Less is more"]


async def test_a_chat_is_with_the_agent_that_it_names(serve, piped):
    server = await serve([], agents={"poet": {"provider": MockProvider(["A verse"])}})
    known, unknown = await asyncio.gather(
        *(piped(b"Hi", link(server), "--agent", a) for a in ("poet", "bard"))
    )
    assert known[:2] == (0, "A verse\n")
    assert (unknown[0], "--agent must be default or poet" in unknown[2]) == (1, True)


async def test_posts_holds_and_a_supervisors_verdict_are_shown_once(serve, tty, piped):
    server = await serve([ToolCall("refund"), "Asked", "Fine", "It is paid"], **staff.with_staff())
    address = f"{server.url}/ui/#token={staff.ADA}"
    terminal = tty(address)
    await terminal.type("Refund\r")
    await terminal.type("And?\r", at=r"refund waits for a member of staff\n\nAsked\n\n>$")
    await terminal.type("half", at=r"Fine\n\n>$")
    id = (await server.http(staff.ADA).get("/chats")).json()["conversations"][0]["sessionId"]
    await staff.decide(server, id, "allow", reason=HOSTILE)
    await terminal.shows(r"refund done \(allowed by Sam: .*title.*\)\n\nIt is paid\n\n> half$")
    await staff.act(server, id, "take")
    await terminal.shows(r"Sam has this chat.*> half$")
    await staff.act(server, id, "messages", content="Hello **there**")
    await terminal.shows(r"Sam:\nHello there\n\n> half$")
    status, out, err = await piped(b"Thanks", address, "--session", id)
    assert (status, out, err.count("Sam has this chat")) == (0, "", 1)
    await staff.act(server, id, "release")
    await terminal.shows(r"The assistant is back.\n\n> half$")
    assert [terminal.text.count(text) for text in ("● refund", "Fine", "Sam has this chat")] == [2, 1, 1]
    assert "\x1b]0;title" not in terminal.raw
    assert terminal.text.count("> half") == 1
