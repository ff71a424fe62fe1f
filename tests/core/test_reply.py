import pytest

from hal_engine import Echo, Finish, ProviderError, Request, Text, Thinking, ToolCall, Usage, UserMessage
from hal_engine.core.reply import ReplyBuilder


def gathered(*chunks):
    reply = ReplyBuilder()
    reply.begin(Request((UserMessage("Hi"),)))
    for chunk in chunks:
        reply.add(chunk)
    return reply


def parts(*chunks, taken=()):
    return gathered(*chunks).finish(taken, keep_calls=True)


def test_a_surrogate_pair_is_joined_across_chunks_and_a_lone_half_replaced():
    assert parts(Text("\ud83d"), Text("\ude00 \ud83d")) == (Text("😀 \ufffd"),)
    assert parts(Thinking("", Echo("v", {"s": "\ud83d"}))) == (Thinking("", Echo("v", {"s": "\ufffd"})),)


def test_every_call_gets_an_id_of_its_own():
    ids = "", "a", "a", "old", "\ud800", "\ud801"
    calls = parts(*(ToolCall("f", {"n": n}, id) for n, id in enumerate(ids)), taken=["old"])
    assert len({call.id for call in calls} - {"", "old"}) == 6


def test_a_call_that_is_streamed_twice_under_one_id_is_one_call():
    assert len(parts(ToolCall("f", {"n": 1}, "a"), Text("So"), ToolCall("f", {"n": 1}, "a"))) == 2
    assert (
        len(parts(ToolCall("roll", id="a"), ToolCall("roll", id="b"), ToolCall("roll"), ToolCall("roll")))
        == 4
    )


def test_arguments_that_are_not_json_become_a_problem_for_the_model_to_correct():
    [call] = parts(ToolCall("f", {"n": float("nan")}))
    assert (call.arguments, call.problem) == ({}, "they are not valid JSON (a number is not finite)")


def test_a_provider_that_yields_plain_strings_is_told_so():
    with pytest.raises(ProviderError, match="gave a str"):
        gathered("Hello")


def test_usage_is_an_estimate_unless_the_vendor_reported_it_and_finished():
    assert gathered(Text("Hi"), Usage(7, 3), Finish()).usage() == Usage(7, 3)
    assert gathered(Usage(7, 1), Text("a" * 30)).usage() == Usage(7, 11, estimated=True)
