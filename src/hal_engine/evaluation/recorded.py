"""Writes a stored chat as a cases file. The staff plugin uses this too, so it imports only `core`."""

import io
from collections.abc import Iterator, Sequence

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from hal_engine.core import records as r
from hal_engine.core.entries import TextEntry, entries_of
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject, one_line
from hal_engine.core.user import User
from hal_engine.evaluation.calls import Call, calls_in

MAX_FILE_BYTES = 8_000_000
_NAME_CHARS = 60
_HEADER = """\
# Run this with `hal eval CONFIG FILE`. Each tool returns what it returned in the chat, and none really runs.
# `expect` holds what happened. Change it to what should have happened, and add checks on the answer.
"""
_APPROVALS = {"allow": "allow", "allow_and_remember": "allow", "deny": "deny"}


def case_file(session_id: str, owner: User, records: Sequence[r.Record]) -> bytes:
    """The YAML of a case that replays the chat. Raises HalError if the chat is empty or too large."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = False, MAX_FILE_BYTES
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump({"cases": [_case(session_id, owner, records)]}, text)
    data = (_HEADER + text.getvalue()).encode()
    if len(data) > MAX_FILE_BYTES:
        raise HalError(
            "TOO_LARGE", f"This chat is too long for a case, which may have {MAX_FILE_BYTES:,} bytes."
        )
    return data


def _case(session_id: str, owner: User, records: Sequence[r.Record]) -> JsonObject:
    inputs = [each.input for each in records if isinstance(each, r.Started | r.Joined)]
    sent = [each for each in inputs if not each.is_answer]  # An answer is replayed as its question's result.
    if not sent:
        raise HalError("INVALID_MESSAGE", "This chat has no message yet, so there is nothing to replay.")
    calls = [call for call in calls_in(records) if call.is_accepted]
    browser_tools = {tool.name: tool for message in sent for tool in message.client_tools}
    case = {
        "name": f"{one_line(sent[0].content, _NAME_CHARS)} ({session_id[:8]})",
        "note": "\n".join(
            [f"From the chat {session_id}.", *_left_out(sent, records), *_last_answer(records)]
        ),
        "user": owner.id,
        "tenant": owner.tenant,
        "scopes": sorted({*sent[-1].scopes, *sent[-1].granted}),
        "agent": None if sent[0].agent == r.DEFAULT_AGENT else sent[0].agent,
        "client_tools": [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            for tool in browser_tools.values()
        ],
        "messages": [
            each.content if each.context is None else {"content": each.content, "context": each.context}
            for each in sent
        ],
        **_script(calls),
        "expect": {"calls": [*dict.fromkeys(call.name for call in calls)]},
    }
    return {key: value for key, value in case.items() if value}


def _script(calls: Sequence[Call]) -> JsonObject:
    """The recorded results and decisions. A tool with one plain result gets the short form."""
    tools: JsonObject = {}
    results: list[JsonObject] = []
    approvals: JsonObject = {}
    for name in dict.fromkeys(call.name for call in calls):
        own = [call for call in calls if call.name == name]
        decisions = [_APPROVALS.get(call.verdict, "wait") for call in own if call.needed_approval]
        if {*decisions} - {"allow"}:
            approvals[name] = decisions if len(decisions) > 1 else decisions[0]
        ran = [call for call in own if not call.needed_approval or _APPROVALS.get(call.verdict) == "allow"]
        outcomes = [*map(_outcome, ran)]
        if [[*each] for each in outcomes] == [["returns"]]:
            tools[name] = outcomes[0]["returns"]
            continue
        for call, outcome in zip(ran, outcomes, strict=True):
            # The last result fits any arguments, since a model seldom words a query the same way twice.
            only_for = {} if call is ran[-1] else {"arguments": call.final_arguments or call.arguments}
            results.append({"tool": name, **only_for, **outcome})
    return {"tools": tools, "results": results, "approvals": approvals}


def _outcome(call: Call) -> JsonObject:
    if call.end is None:
        return {"error": "The call has not finished."}
    extras = {"display": call.display, "suppress_response": call.end.suppress}
    outcome = {"returns" if call.end.status == "done" else "error": call.end.content}
    return outcome | {key: value for key, value in extras.items() if value}


def _left_out(sent: Sequence[r.Input], records: Sequence[r.Record]) -> Iterator[str]:
    found = {
        "attachments": any(each.attachments for each in sent),
        "a turn's own prompt or route": any(each.prompt or each.route for each in sent),
        "a turn's own tools or skills": any(each.allow_lists or each.skills is not None for each in sent),
        "messages from staff or the server": any(isinstance(each, r.Posted) for each in records),
        "history that the client brought": any(isinstance(each, r.Seeded) for each in records),
        "metadata": any(isinstance(each, r.MetadataSet) for each in records),
    }
    if missing := [name for name, is_there in found.items() if is_there]:
        yield f"Left out: {', '.join(missing)}."


def _last_answer(records: Sequence[r.Record]) -> Iterator[str]:
    entries = dict(pair for record in records for pair in entries_of(record)).values()
    said = [each for each in entries if isinstance(each, TextEntry) and each.role == "assistant"]
    if answers := [each.content for each in said if each.content and not each.author]:
        yield f"The last answer was:\n{answers[-1]}"


class _Representer(SafeRepresenter):
    """Writes text of several lines as a block, and escapes whatever a terminal or an editor would act on."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> ScalarNode:
        style = "|" if "\n" in text else None
        is_plain = text.replace("\n", "").isprintable() and not text[:1].isspace()
        node: ScalarNode = self.represent_scalar("tag:yaml.org,2002:str", text, style if is_plain else '"')
        return node


_Representer.add_representer(str, _Representer.represent_text)
