"""A few rules that play the model, so that the shop runs without a key."""

import re

from hal_engine import MockProvider, Request, ToolCall, ToolMessage, ToolOutput

HELP = (
    "I am a mock model, and know only a few words. Ask about returns, delivery, an order or a refund, "
    "or ask for a person. Set `HAL_MODEL` for a real model."
)


def reply(request: Request) -> str | ToolCall:
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return report(last.outputs[0])
    if last.content.startswith("["):  # The engine tells the model of a supervisor's verdict in brackets.
        reason = re.search(r"Their reason: (.*) Tell the user", last.content, re.DOTALL)
        return f"I am sorry, the refund was not approved. {reason[1] if reason else ''}".strip()
    if re.search(r"\b(person|human)\b", last.content, re.IGNORECASE):
        return ToolCall("hand_off", {"reason": last.content[:200]})
    if order_id := re.search(r"\b[A-Za-z]-\d+\b", last.content):
        name = "refund" if "refund" in last.content.lower() else "order_status"
        if name not in [tool.name for tool in request.tools]:
            return "Please sign in to see your orders."
        return ToolCall(name, {"order_id": order_id[0]})
    best_passage = re.search(r"<passage[^>]*>\n(.*?)\n</passage>", request.system, re.DOTALL)
    return best_passage[1] if best_passage else HELP


def report(output: ToolOutput) -> str:
    if output.name == "hand_off":
        return "I have asked a colleague to join us."
    if "has NOT been made yet" in output.content:
        return "I have asked a supervisor to approve this refund, and will tell you here."
    return output.content.removeprefix("This call is not permitted. ")


model = MockProvider(reply, delay_seconds=0.02)
