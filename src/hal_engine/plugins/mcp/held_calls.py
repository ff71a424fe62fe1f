"""Keeps a call open while the user answers, for servers from before 2026, which ask in the middle of one.

Such a request does not say which call it belongs to, so only a connection of one user may hold calls.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

import mcp_types as types
from mcp.client import ClientRequestContext

from hal_engine.core.errors import OutcomeUnknown
from hal_engine.plugins.mcp.forms import Interview, UnusableForm

HOLD_SECONDS = 600
MAX_HELD_CALLS = 20

Outcome = types.CallToolResult | types.InputRequiredResult


class _HeldCall:
    def __init__(self, call: Coroutine[None, None, Outcome]) -> None:
        self.task = asyncio.create_task(call)
        self.asked: asyncio.Future[Interview] = asyncio.Future()
        self.response: asyncio.Future[types.ElicitResult] = asyncio.Future()
        self.expiry: asyncio.TimerHandle | None = None


class HeldCalls:
    """The open calls of one connection, by their ids."""

    def __init__(self) -> None:
        self._calls: dict[str, _HeldCall] = {}
        self._tasks: set[asyncio.Task[Outcome]] = set()

    def __bool__(self) -> bool:
        return bool(self._calls)

    async def start(self, call_id: str, call: Coroutine[None, None, Outcome]) -> Outcome | Interview:
        """Run the call until it ends or its server asks something."""
        held = self._calls[call_id] = _HeldCall(call)
        self._tasks.add(held.task)
        held.task.add_done_callback(self._forget_task)
        return await self._next(call_id, held)

    async def resume(self, call_id: str, interview: Interview) -> Outcome | Interview:
        """Give the server the user's response. Raises OutcomeUnknown if the call is no longer open here."""
        if (held := self._calls.get(call_id)) is None:
            raise OutcomeUnknown
        response, held.asked, held.response = held.response, asyncio.Future(), asyncio.Future()
        if not response.done():  # The server may have given up waiting. The call's result then says so.
            response.set_result(interview.results()[""])
        return await self._next(call_id, held)

    def abandon(self, call_id: str) -> None:
        """Cancel a call at the server, if it is open."""
        if held := self._calls.pop(call_id, None):
            if not held.response.done():
                held.response.set_result(types.ElicitResult(action="cancel"))
            if held.expiry:
                held.expiry.cancel()
            held.task.cancel()

    async def elicit(
        self, context: ClientRequestContext, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """Take a server's request, and show it on the latest call that is not asking already."""
        free = [held for held in self._calls.values() if not (held.asked.done() or held.task.done())]
        try:
            if not free:
                raise UnusableForm("no call is open on which to ask")
            if len(self._calls) - len(free) >= MAX_HELD_CALLS:
                raise UnusableForm(f"{MAX_HELD_CALLS} calls are waiting for them already")
            free[-1].asked.set_result(Interview.of({"": params}, is_held=True))
        except UnusableForm as error:
            return types.ErrorData(code=types.INVALID_REQUEST, message=f"The user was not asked: {error}.")
        return await free[-1].response

    async def aclose(self) -> None:
        for call_id in [*self._calls]:
            self.abandon(call_id)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _next(self, call_id: str, held: _HeldCall) -> Outcome | Interview:
        if held.expiry:
            held.expiry.cancel()
        either: list[asyncio.Future[Any]] = [held.task, held.asked]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.abandon(call_id)
            raise
        if not held.task.done():
            held.expiry = asyncio.get_running_loop().call_later(HOLD_SECONDS, self.abandon, call_id)
            return held.asked.result()
        self.abandon(call_id)
        if held.task.cancelled():  # The connection was lost.
            raise OutcomeUnknown
        return held.task.result()

    def _forget_task(self, task: asyncio.Task[Outcome]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # An abandoned call's error has no reader, and asyncio would log that.
