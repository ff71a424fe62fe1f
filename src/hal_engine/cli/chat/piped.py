"""`hal chat` in a pipeline. It reads one message, and prints only the text of the answer."""

import asyncio
import sys
from contextlib import suppress
from itertools import dropwhile
from typing import TextIO

from rich.console import Console

from hal_engine.cli.chat.client import Client
from hal_engine.cli.chat.screen import INDENT, tool_line
from hal_engine.cli.chat.state import Chat, Entry, hold_notice, waiting_calls, with_children
from hal_engine.cli.chat.text import literal
from hal_engine.core.errors import ConfigError

MAX_INPUT_BYTES = 16 * 1024 * 1024
_CANNOT_ASK = "The user is running a script and cannot be asked."
_STOP_SECONDS = 5


def read_message(errors: Console) -> str:
    if sys.stdin.isatty():
        errors.print("Type one message, then Ctrl-D.")
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise ConfigError(f"Standard input has more than {MAX_INPUT_BYTES} bytes.")
    try:
        message = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"Standard input is not UTF-8 text: see byte {error.start}.") from None
    if not message.strip():
        raise ConfigError("Standard input is empty. Pipe in a message, or run this on a terminal.")
    return message


async def answer_once(message: str, out: TextIO, errors: Console, client: Client) -> int:
    """Send the message, print the answer, and return the exit status.

    The text is printed once the turn has ended, because until then the server may replace it.
    """
    chat = client.chat
    chat.notices.clear()  # These notices are about earlier turns.
    if chat.held_by:
        chat.notices.append(hold_notice(chat.held_by))
    id = await client.send_message(message)
    try:
        await _follow(client, id, errors)
    except asyncio.CancelledError:  # Ctrl-C
        await client.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await _follow(client, id, errors)
    answers = [
        entry for entry in _turn_entries(chat, id).values() if entry.role == "assistant" and entry.content
    ]
    if answers:
        print("\n\n".join(entry.content for entry in answers).rstrip("\n"), file=out, flush=True)
    if any(entry.truncated for entry in answers):
        errors.print("The answer was cut short.")
    return 0 if chat.own_statuses[id] == "done" else 1


async def _follow(client: Client, message_id: str, errors: Console) -> None:
    """Wait for the message's ending. Meanwhile report tool calls, and decline those that need a person."""
    chat, reported = client.chat, set[str]()
    while chat.own_statuses[message_id] is None:
        await client.wait_for_change()
        if any(notice.style == "red" for notice in chat.notices) and chat.requests:
            await asyncio.sleep(1)  # Pause after a refusal, such as a rate limit, before responding again.
        turn = _turn_entries(chat, message_id)
        for entry in turn.values():
            if entry.role == "tool" and not entry.is_open and entry.tool_call_id not in reported:
                reported.add(entry.tool_call_id)
                for depth, call in with_children(entry):
                    if call.role == "tool":
                        errors.print(literal(" " * INDENT * depth) + tool_line(call))
        own_calls = waiting_calls(turn.values())
        for request in chat.requests:
            if request.tool_call_id in own_calls and request.status == "awaiting_approval":
                await client.decide(request.tool_call_id, "deny", _CANNOT_ASK)
            elif request.tool_call_id in own_calls:
                await client.answer(request.tool_call_id, _CANNOT_ASK)
        while chat.notices:
            errors.print(literal(*chat.notices.pop(0)))


def _turn_entries(chat: Chat, message_id: str) -> dict[int, Entry]:
    """The entries that answer a message, up to the next message that follows an answer."""
    turn: dict[int, Entry] = {}
    for index, entry in dropwhile(lambda item: item[1].message_id != message_id, chat.entries.items()):
        if entry.author or index >= chat.entry_counts.get(message_id, len(chat.entries)):
            break  # A post, or a turn that the server began later, is no part of the answer.
        if entry.role != "user":
            turn[index] = entry
        elif turn and turn[max(turn)].role != "tool":
            break
    return turn
