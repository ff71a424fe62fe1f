"""The chat on a terminal: read a message, follow its turn, and ask whatever the turn needs."""

import asyncio
import re
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from prompt_toolkit.keys import Keys
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from hal_engine.cli.chat.client import Client
from hal_engine.cli.chat.keyboard import Interrupted, Keyboard
from hal_engine.cli.chat.screen import Screen
from hal_engine.cli.chat.state import arguments_of, waiting_calls
from hal_engine.cli.chat.text import literal
from hal_engine.core.frames import ToolStatus
from hal_engine.core.records import Decision

_REDRAW_SECONDS = 0.06
_HELP = "Enter sends, Alt-Enter adds a line, Ctrl-C stops an answer, /retry retries a failure, Ctrl-D leaves."
_VERDICTS: dict[str, Decision] = {
    **dict.fromkeys(("y", "yes"), "allow"),
    **dict.fromkeys(("n", "no"), "deny"),
    **dict.fromkeys(("a", "always"), "allow_and_remember"),
}


async def converse(console: Console, keyboard: Keyboard, client: Client) -> int:
    """Chat until the user leaves, and return the exit status."""
    with suppress(EOFError):
        await _Terminal(console, keyboard, client).run()
    return 0


class _Terminal:
    def __init__(self, console: Console, keyboard: Keyboard, client: Client) -> None:
        self._console, self._keyboard, self._client = console, keyboard, client
        self._chat, self._screen = client.chat, Screen(console, client.chat)

    async def run(self) -> None:
        greeting = self._client.greeting
        examples = [] if greeting.resumed else [f"Try: {prompt}" for prompt in greeting.example_prompts[:3]]
        self._screen.print(literal("\n".join([greeting.message, _HELP, *examples]), "dim"))
        self._keyboard.remember(e.content for e in self._chat.entries.values() if e.role == "user")
        while True:
            self._screen.print_finished()
            if self._needs_the_user():
                await self._respond(self._chat.requests[0])
            elif self._chat.is_busy:
                await self._follow()
            else:
                await self._read_message()

    def _needs_the_user(self) -> bool:
        return bool(self._chat.requests) and self._client.is_online and not self._client.is_stopping

    async def _read_message(self) -> None:
        chat = self._chat
        shown = len(chat.entries), chat.held_by, chat.changed_from
        with suppress(Interrupted):
            text = await self._prompt_unless(
                lambda: chat.is_busy or (len(chat.entries), chat.held_by, chat.changed_from) != shown,
                self._keyboard.message(),
            )
            if text and text.strip():
                self._console.print()
                if text.strip() == "/retry":
                    await self._client.retry()
                else:
                    await self._client.send_message(text)

    async def _follow(self) -> None:
        client, spinner = self._client, Spinner("dots", style="cyan")
        controls: list[Keys] = []
        live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with self._keyboard.listening(controls.append), live:
            while self._chat.is_busy and not self._needs_the_user():
                while controls:
                    if controls.pop(0) == Keys.ControlD:
                        raise EOFError
                    await client.stop()
                began = time.monotonic()
                with self._console:  # The console makes one write of this, so nothing flickers.
                    live.update("")
                    self._screen.print_finished()
                    spinner.update(text=Text(self._status(), "dim"))
                    live.update(self._screen.unfinished(spinner), refresh=True)
                # A private server shares this loop, so drawing never gets more than a third of it.
                await asyncio.sleep(max(_REDRAW_SECONDS, min(2 * (time.monotonic() - began), 1)))
                client.raise_if_failed()
            live.update("")

    def _status(self) -> str:
        if not self._client.is_online:
            return "The connection is lost. Reconnecting. Ctrl-D leaves"
        return "Stopping" if self._client.is_stopping else "Ctrl-C stops"

    async def _respond(self, request: ToolStatus) -> None:
        try:
            if request.status == "awaiting_approval":
                await self._approve(request)
            else:
                await self._answer(request)
        except Interrupted:
            await self._client.stop()
        self._console.print()

    async def _approve(self, request: ToolStatus) -> None:
        name = waiting_calls(self._chat.entries.values())[request.tool_call_id].tool_name
        title = literal(self._agent_prefix(request) + name, "bold") + Text(
            " needs your approval to run with:"
        )
        self._screen.print(Group(title, literal(arguments_of(request.tool_input or {}, indent=2))))
        if request.reason:
            self._screen.print(literal(request.reason, "bold yellow"))
        while (reply := await self._reply(request, "Allow? [y]es, [n]o, [a]lways: ")) is not None:
            word, _, reason = reply.partition(" ")
            verdict = _VERDICTS.get(word.lower().rstrip(","))
            if verdict == "deny" or (verdict and not reason):  # "a moment" allows nothing.
                return await self._client.decide(request.tool_call_id, verdict, reason)

    async def _answer(self, request: ToolStatus) -> None:
        options = {str(number): option for number, option in enumerate(request.options or (), 1)}
        listed = (literal(f"  {number}. {option}") for number, option in options.items())
        self._screen.print(
            Group(literal(self._agent_prefix(request) + (request.question or ""), "bold"), *listed)
        )
        choose = "Numbers" if request.multiple else "A number"
        label = f"{choose}, or your own words: " if options else "Your answer: "
        while (reply := await self._reply(request, label)) is not None:
            numbers = dict.fromkeys(re.split(r"[,\s]+", reply))
            if reply and not numbers.keys() <= options.keys():
                return await self._client.answer(request.tool_call_id, reply)
            if reply and (request.multiple or len(numbers) == 1):
                return await self._client.answer(request.tool_call_id, [options[n] for n in numbers])

    def _agent_prefix(self, request: ToolStatus) -> str:
        agent = waiting_calls(self._chat.entries.values())[request.tool_call_id].agent
        return f"{agent}: " if agent else ""

    async def _reply(self, request: ToolStatus, label: str) -> str | None:
        """Prompt for the user's response. Returns None if the call expires or is settled elsewhere first."""
        reply = await self._prompt_unless(
            lambda: request not in self._chat.requests, self._keyboard.reply(label)
        )
        return reply and reply.strip()

    async def _prompt_unless(
        self, is_obsolete: Callable[[], bool], prompt: Coroutine[None, None, str]
    ) -> str | None:
        """Wait for the prompt's text, or return None as soon as `is_obsolete` is true."""
        tasks = asyncio.create_task(prompt), asyncio.create_task(self._client.until(is_obsolete))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return tasks[0].result() if tasks[0] in done else tasks[1].result()
