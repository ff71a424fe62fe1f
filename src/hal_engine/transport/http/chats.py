"""The HTTP routes under `/chats`. "Chat" is the API's word for a session."""

from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Response

from hal_engine.core import frames as f
from hal_engine.core.entries import Entry, ToolEntry, Wire, iso
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.orchestrator.sessions import DEFAULT_PAGE, MAX_PAGE, OpenSession
from hal_engine.orchestrator.turn import ToolCallResult, Turn, TurnResult
from hal_engine.transport import requests
from hal_engine.transport.http.event_stream import event_stream
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import GUARDS, Admitted, AuthenticatedRequest
from hal_engine.transport.http.responses import respond
from hal_engine.transport.lenient import usable_fields


class ChatMessage(Wire, frozen=True):
    """The text of one message from the user or the assistant."""

    id: str
    role: Literal["user", "assistant"]
    content: str
    timestamp: str
    author: str = ""
    """Who wrote it to the user, if the model did not."""


class NewChatId(Wire, frozen=True):
    """The id of a chat that has just been made."""

    id: str


class NewChat(NewChatId, frozen=True):
    """A chat that has just been created."""

    created_at: str


class Chat(NewChat, frozen=True):
    """A chat with its whole history."""

    title: str
    messages: Sequence[ChatMessage]
    entries: Sequence[JsonObject | None]
    """Every entry at its index, as on the WebSocket. A suppressed entry is null."""


class Chats(Wire, frozen=True):
    """One page of a user's chats."""

    conversations: Sequence[f.Conversation]


class NewTurn(Wire, frozen=True):
    """The ids with which a client follows a turn that the server has accepted."""

    turn_id: str
    message_id: str


class Waiting(Wire, frozen=True):
    """A tool call that waits for a person's approval or answer."""

    tool_call_id: str
    tool_name: str
    tool_input: JsonObject
    status: str
    question: str | None = None
    options: Sequence[str] | None = None
    multiple: bool | None = None
    reason: str | None = None


class Exchange(Wire, frozen=True):
    """A message with its answer, or with the tool calls that the answer waits for."""

    turn_id: str
    status: str
    user_message: ChatMessage | None
    assistant_message: ChatMessage | None
    waiting: Sequence[Waiting] = ()
    pending: Sequence[Waiting] = ()
    """The turn's calls that wait for staff. The turn itself has not waited for them."""
    held_by: str | None = None
    """The person who answers in place of the model, if one does."""


@dataclass(frozen=True, slots=True)
class _ChatRequest(AuthenticatedRequest):
    """A request whose caller owns the chat that its path names."""

    session: OpenSession

    async def start_turn(self) -> Turn:
        """Read the body as a user's message, and start its turn."""
        await self.count("messages")
        if self.service.settings.lenient_messages:
            fields = await usable_fields(await self.body(dict), self.session, self.service.sessions.runtime)
            message = requests.validate(fields | {"type": "user_message"}, requests.UserMessage)
        else:
            message = await self.body(requests.UserMessage)
        # Leaving the block releases the body's memory, which is not needed while the route waits for the
        # answer.
        with self.hold:
            return await message.send(self.session, message.id)


async def _open(id: str, request: Admitted) -> AsyncIterator[_ChatRequest]:
    async with request.service.sessions.open(request.caller, id) as session:
        yield _ChatRequest(request.service, request.raw, request.caller, request.hold, session)


OpenChat = Annotated[_ChatRequest, Depends(_open)]

router = APIRouter(prefix="/chats", tags=["chats"], dependencies=GUARDS)


@router.post("", **documented({201: NewChat}))
async def create_chat(request: Admitted) -> Response:
    session, created_at = await request.service.sessions.create(request.caller)
    return respond(NewChat(session.id, iso(created_at)), 201)


@router.get("", **documented({200: Chats}))
async def list_chats(
    request: Admitted,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = DEFAULT_PAGE,
    updated_at: Annotated[str | None, Query(alias="beforeUpdatedAt")] = None,
    session_id: Annotated[str, Query(alias="beforeSessionId")] = "",
) -> Response:
    """List chats, newest first. For the next page, pass the last chat's `updatedAt` and `sessionId`."""
    before = None
    if updated_at is not None:
        before = requests.validate({"updatedAt": updated_at, "sessionId": session_id}, requests.Cursor)
    page = requests.ListConversations(limit, before)
    return respond(Chats(await request.service.conversations(request.user, page)))


@router.get("/{id}", **documented({200: Chat}))
async def get_chat(chat: OpenChat) -> Response:
    return await chat.paged(_chat_json(chat.session), "application/json")


@router.get("/{id}/versions", **documented({200: Chats}))
async def list_versions(chat: OpenChat) -> Response:
    """The chat, the one that it was forked from and their other forks, oldest first."""
    return respond(
        Chats(chat.service.listed(await chat.service.sessions.versions(chat.user, chat.session.id)))
    )


@router.patch("/{id}", **documented({200: requests.Rename}, requests.Rename))
async def rename_chat(chat: OpenChat) -> Response:
    await chat.session.rename((await chat.body(requests.Rename)).title)
    return respond(requests.Rename(chat.session.state.title))


@router.delete("/{id}", **documented({204: None}))
async def erase_chat(id: str, request: Admitted) -> Response:
    await request.service.sessions.handle(request.caller, id).erase()
    return Response(status_code=204)


@router.post("/{id}/messages", **documented({201: Exchange, 202: Exchange}, requests.UserMessage))
async def send_message(chat: OpenChat) -> Response:
    """Send a message and wait for the answer. 202 means that a tool call waits for a person."""
    turn = await chat.start_turn()
    result = await turn
    if failure := result.error:
        raise HalError(failure.code, failure.message, retry_after=failure.retry_after)
    return respond(_exchange(chat.session, result), 202 if result.status == "waiting" else 201)


@router.post("/{id}/turns", **documented({202: NewTurn}, requests.UserMessage))
async def start_turn(chat: OpenChat) -> Response:
    """Send a message without waiting for the answer. Follow its turn at `events`."""
    return _accepted(await chat.start_turn())


@router.post("/{id}/retry", **documented({202: NewTurn}, requests.Retry, is_body_required=False))
async def retry_turn(chat: OpenChat) -> Response:
    """Continue the last turn, which failed. Follow it at `events`."""
    await chat.count("messages")
    body = await chat.raw_body() or b"{}"
    retry = await chat.hold.parse(body, lambda value: requests.validate(value, requests.Retry))
    return _accepted(await chat.session.retry(id=retry.id))


@router.get("/{id}/events", **documented({200: None}))
async def watch_chat(chat: OpenChat, last_event_id: Annotated[int | None, Header(ge=0)] = None) -> Response:
    """Stream the chat's frames as server-sent events."""
    return event_stream(chat, chat.session, last_event_id)


@router.get("/{id}/files/{file_id}", **documented({200: None}))
async def download(chat: OpenChat, file_id: str) -> Response:
    """Download a file that an entry refers to."""
    return await file_response(chat, chat.session, file_id)


async def file_response(request: AuthenticatedRequest, session: OpenSession, file_id: str) -> Response:
    file, pieces = await session.open_file(file_id)
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "Content-Security-Policy": "sandbox",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }
    return await request.paged(pieces, file.media_type, headers)


@router.post("/{id}/stop", **documented({202: None}))
async def stop_turn(chat: OpenChat) -> Response:
    await chat.session.stop()
    return respond({}, 202)


@router.post("/{id}/decisions", **documented({202: NewTurn}, requests.Decide))
async def decide(chat: OpenChat) -> Response:
    """Allow or deny a tool call that waits for approval."""
    decision = await chat.body(requests.Decide)
    return _accepted(
        await chat.session.decide(decision.tool_call_id, decision.verdict, decision.reason or "")
    )


@router.post("/{id}/answers", **documented({202: NewTurn}, requests.Answer))
async def answer(chat: OpenChat) -> Response:
    """Answer a question, or give the result of a tool that runs on the client."""
    given = await chat.body(requests.Answer)
    if given.attachments:
        await chat.count("messages")
    return _accepted(await given.send(chat.session))


@router.post("/{id}/fork", **documented({201: NewChatId}, requests.Fork))
async def fork_chat(chat: OpenChat) -> Response:
    """Create a new chat that has the entries before `index`."""
    await chat.count("messages")
    body = await chat.body(requests.Fork)
    fork = await chat.session.fork(body.index)
    return respond(NewChatId(fork.id), 201)


async def _chat_json(session: OpenSession) -> AsyncIterator[bytes]:
    """Encode a `Chat` as JSON, piece by piece. The log is read once for each of the chat's two lists."""
    state = session.state
    empty = Chat(session.id, iso(state.created_at), state.title or state.preview, (), ())
    start, between, end = msgspec.json.encode(empty).rsplit(b"[]", 2)
    yield start
    messages = (_messages(session.id, page.items()) async for page in session.entry_pages(state.length))
    async for piece in _json_array(messages):
        yield piece
    yield between
    async for piece in _json_array([*page.values()] async for page in session.entry_pages(state.length)):
        yield piece
    yield end


async def _json_array(pages: AsyncIterator[Sequence[object]]) -> AsyncIterator[bytes]:
    """Encode the items of all the pages as one JSON array."""
    separator = b""
    yield b"["
    async for page in pages:
        if page:
            yield separator + msgspec.json.encode(page)[1:-1]
            separator = b","
    yield b"]"


def _accepted(turn: Turn) -> Response:
    return respond(NewTurn(turn.id, turn.message_id), 202)


def _messages(chat_id: str, entries: Iterable[tuple[int, Entry | None]]) -> list[ChatMessage]:
    """Pick the entries that hold text from the user or the assistant, leaving out tools and thinking."""
    return [
        ChatMessage(
            f"{chat_id}-{index}", entry.role, entry.content, entry.timestamp, getattr(entry, "author", "")
        )
        for index, entry in entries
        if entry and not isinstance(entry, ToolEntry) and entry.role != "thinking" and entry.content
    ]


def _waiting(call: ToolCallResult) -> Waiting:
    question = call.question
    details = (question.text, question.options, question.multiple) if question else ()
    waiting = Waiting(call.id, call.name, call.arguments, call.status, *details)
    return msgspec.structs.replace(waiting, reason=call.reason or None)


def _exchange(session: OpenSession, result: TurnResult) -> Exchange:
    messages = _messages(session.id, result.entries.items())
    user_message = next((message for message in messages if message.role == "user"), None)
    state = session.state
    pending = tuple(_waiting(call) for call in result.tool_calls if call.status == "awaiting_staff")
    if result.status == "waiting":
        waiting = [*map(_waiting, result.waiting)]
        return Exchange(result.turn_id, result.status, user_message, None, waiting, pending)
    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    id, timestamp = (last.id, last.timestamp) if last else (result.turn_id, iso(state.updated_at))
    answer = ChatMessage(id, "assistant", result.text, timestamp)
    held_by = state.hold.author if state.hold else None
    return Exchange(result.turn_id, result.status, user_message, answer, (), pending, held_by)
