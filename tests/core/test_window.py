from hypothesis import given, settings
from hypothesis import strategies as st

from hal_engine import AssistantMessage, Request, Text, ToolCall, ToolMessage, ToolOutput, UserMessage
from hal_engine.core.messages import FOLLOW_UP
from hal_engine.core.text import cap
from hal_engine.core.window import fit, latest, request_tokens

texts = st.builds(str.__mul__, st.sampled_from("aé字"), st.integers(1, 900))


@st.composite
def exchange(draw):
    messages = [UserMessage(draw(texts))]
    for results in draw(st.lists(st.lists(texts, min_size=1, max_size=3), max_size=2)):
        messages.append(AssistantMessage(tuple(ToolCall("f", {}, str(n)) for n in range(len(results)))))
        messages.append(ToolMessage(tuple(ToolOutput(str(n), "f", text) for n, text in enumerate(results))))
    return (*messages, *draw(st.sampled_from([(), (AssistantMessage((Text("Done."),)),)])))


def shape(messages):
    return [[output.id for output in m.outputs] if isinstance(m, ToolMessage) else m for m in messages]


def smallest(message):
    if not isinstance(message, ToolMessage):
        return message
    shortest = (min(o.content, cap(o.content, 200), key=lambda t: len(t.encode())) for o in message.outputs)
    return ToolMessage(tuple(ToolOutput("", "f", content) for content in shortest))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(exchange(), min_size=1, max_size=4), st.integers(1, 4000), st.integers(1, 12))
def test_trimming_keeps_as_many_whole_exchanges_as_fit(exchanges, tokens, count):
    endings = [sum(exchanges[start:], ()) for start in range(len(exchanges))]
    assert latest(endings[0], count) == next((e for e in endings if len(e) <= count), endings[-1])
    fitted = fit(Request(endings[0], "Be brief."), tokens)
    if whole := [e for e in endings if request_tokens(Request(e, "Be brief.")) <= tokens]:
        assert fitted.messages == whole[0]
        return
    assert shape(fitted.messages) == shape(endings[-1])
    if request_tokens(Request(tuple(map(smallest, endings[-1])), "Be brief.")) <= tokens:
        assert request_tokens(fitted) <= tokens


def test_a_request_to_continue_is_never_sent_without_what_it_continues():
    messages = (UserMessage("Write."), AssistantMessage((Text("a" * 900),)), UserMessage("Go on.", FOLLOW_UP))
    assert fit(Request(messages), 100).messages == messages
