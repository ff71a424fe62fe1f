"""One step of a turn: run the calls of the model's last reply, side by side."""

import asyncio
import time
from contextlib import suppress

from hal_engine.core.state import Call, Turn
from hal_engine.core.steps import RunErrand, RunTools, next_step
from hal_engine.diagnostics import set_subject
from hal_engine.orchestrator.errands import run_errand
from hal_engine.orchestrator.run import Interrupted, Run
from hal_engine.orchestrator.tool_call import ToolCallRun


async def run_tools(run: Run) -> None:
    """Until each call has finished or waits for a person. One that is approved meanwhile starts at once."""
    running: set[str] = set()
    changed = asyncio.Event()

    async def run_one(turn: Turn, call: Call) -> None:
        set_subject(tool=call.request.name)
        try:
            with suppress(Interrupted):  # The turn's ending gives the call its result.
                await ToolCallRun(run, turn, call).advance()
        finally:
            running.discard(call.id)
            changed.set()

    with run.feed.listening(changed.set):
        async with asyncio.TaskGroup() as group:
            while True:
                step = next_step(run.state, run.runtime.limits, time.time())
                if isinstance(step, RunErrand):  # A child does not wait for the calls beside it.
                    await run_errand(run, step.errand)
                    continue
                if isinstance(step, RunTools) and not run.must_stop:
                    for call in step.calls:
                        if call.id not in running:
                            running.add(call.id)
                            group.create_task(run_one(step.turn, call))
                if not running:
                    return
                await changed.wait()
                changed.clear()
