"""Finds the side effects that have already happened, so that none happens again without approval."""

from hal_engine.core import records as r
from hal_engine.core.entries import layout
from hal_engine.core.messages import ToolCall
from hal_engine.core.state import PERFORMED_KEPT, fingerprint
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.tools.registry import Tool


def fingerprints(request: ToolCall, tool: Tool | None) -> set[str]:
    """The fingerprints of a call.

    Two calls match if the model wrote the same arguments, or if the function would get the same.
    """
    found = {fingerprint(request.name, request.arguments)}
    if tool and not tool.check(meant := tool.read(request.arguments)):
        found.add(fingerprint(request.name, tool.interpret(tool.with_defaults(meant))))
    return found


async def side_effects(runtime: Runtime, feed: Feed, *, position: int = 0, index: int = 0) -> tuple[str, ...]:
    """The fingerprints of the side effects that started from this log position and entry index on.

    Children's calls are included. So is every call that went to an approver, since it may run at any time.
    """
    tools = runtime.agent_of(feed.log.state).tools()
    found: list[str] = []
    requests: dict[int, ToolCall] = {}
    async for page in feed.log.pages(position):
        for record in page:
            if isinstance(record, r.Replied):
                requests = dict(layout(record)[1])
            elif isinstance(record, r.Notified) and (call := record.input.call):
                requests = {call.index: ToolCall(call.tool_name, call.arguments)}
            elif isinstance(record, r.Referred) or (
                isinstance(record, r.ToolStarted) and record.index >= index
            ):
                tool = tools.get(requests[record.index].name)
                if tool is None or tool.has_side_effects:
                    found += sorted(fingerprints(requests[record.index], tool))
            elif isinstance(record, r.Parked) and record.for_client and record.index >= index:
                tool = tools.get(requests[record.index].name)  # It is None for one that came with a message.
                if tool and tool.has_side_effects:
                    found += sorted(fingerprints(requests[record.index], tool))
            elif isinstance(record, r.Parked) and record.child_spec and record.index >= index:
                with feed.feeds.hold(record.child_spec.child.session_id) as child:
                    await child.log.refresh()
                    if not child.log.state.erased:
                        found += await side_effects(runtime, child)
    return tuple(dict.fromkeys(found))[-PERFORMED_KEPT:]
