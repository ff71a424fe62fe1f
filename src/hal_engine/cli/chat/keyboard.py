"""Reads the keyboard: whole lines at a prompt, and between prompts Ctrl-C, Ctrl-D and keys typed ahead."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from hal_engine.cli.chat.screen import PROMPT


class Interrupted(Exception):
    """The user pressed Ctrl-C at a prompt. A KeyboardInterrupt would end the event loop."""


class Keyboard:
    """Prompts the user. Each prompt raises Interrupted for Ctrl-C, and EOFError for Ctrl-D."""

    def __init__(self, screen: TextIO) -> None:
        self._input, self._output = create_input(), create_output(screen)
        self._messages, self._replies = self._session(), self._session()
        self._typed_ahead: list[KeyPress] = []
        self._draft = ""

    def remember(self, messages: Iterable[str]) -> None:
        """Add earlier messages to the history that the up arrow goes through."""
        for message in messages:
            self._messages.history.store_string(message)

    async def message(self) -> str:
        """Prompt for a message.

        If this is cancelled, the prompt is erased, so that it does not look like a message that was sent. The
        next call then starts with what had been typed.
        """
        store_typeahead(self._input, self._typed_ahead)
        draft, self._draft, self._typed_ahead = self._draft, "", []
        self._messages.app.erase_when_done = False
        prompt = asyncio.create_task(self._messages.prompt_async([("bold ansicyan", PROMPT)], default=draft))
        try:
            return await asyncio.shield(prompt)
        except asyncio.CancelledError:
            self._messages.app.erase_when_done = True
            has_begun = self._messages.app.is_running or prompt.done()
            prompt.cancel()
            await asyncio.gather(prompt, return_exceptions=True)
            self._draft = self._messages.default_buffer.text if has_begun else draft
            raise

    async def reply(self, label: str) -> str:
        """Prompt for a decision or an answer.

        Keys that were typed before the prompt are kept for the next message, so that they cannot approve a
        call.
        """
        self._typed_ahead += get_typeahead(self._input) + self._input.read_keys()
        return await self._replies.prompt_async([("bold ansiyellow", label)])

    @contextmanager
    def listening(self, on_control: Callable[[Keys], None]) -> Iterator[None]:
        """Collect keys without echoing them, and pass Ctrl-C and Ctrl-D to `on_control`."""

        def dispatch(presses: list[KeyPress]) -> None:
            for press in presses:
                if press.key in (Keys.ControlC, Keys.ControlD):
                    on_control(Keys(press.key))
                elif press.key != Keys.CPRResponse:
                    self._typed_ahead.append(press)
            if self._input.closed:
                on_control(Keys.ControlD)

        self._output.enable_bracketed_paste()
        self._output.flush()
        try:
            with self._input.raw_mode(), self._input.attach(lambda: dispatch(self._input.read_keys())):
                dispatch(get_typeahead(self._input))
                yield
        finally:
            self._output.disable_bracketed_paste()
            self._output.flush()

    def _session(self) -> PromptSession[str]:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        return PromptSession(
            input=self._input, output=self._output, key_bindings=keys, interrupt_exception=Interrupted
        )
