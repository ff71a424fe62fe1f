import pytest

from hal_engine.core.errors import ProviderError
from hal_engine.providers.wire.sse import MAX_EVENT_BYTES, EventDecoder

STREAM = "\ufeffdata: é\n\n: comment\n\n\nevent: x\ndata:a\ndata: b\n\ndata: c\n\ndata: unfinished".encode()


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_events_are_the_same_in_reads_of_any_size(newline):
    stream = STREAM.replace(b"\n", newline)
    for size in range(1, len(stream) + 1):
        decoder = EventDecoder()
        events = [
            event for at in range(0, len(stream), size) for event in decoder.feed(stream[at : at + size])
        ]
        assert events == ["é".encode(), b"a\nb", b"c"]


def test_an_endless_event_is_refused():
    decoder = EventDecoder()
    assert decoder.feed(b"x" * MAX_EVENT_BYTES) == []
    with pytest.raises(ProviderError, match="an event of more than"):
        decoder.feed(b"x")


@pytest.mark.parametrize("cut", [0, 9, MAX_EVENT_BYTES, MAX_EVENT_BYTES + 1])
def test_the_limit_is_on_one_event_wherever_a_read_ends(cut):
    def events(size):
        decoder, stream = EventDecoder(), b"data: ".ljust(size, b"x") + b"\n\ndata: next\n\n"
        return [*decoder.feed(stream[:cut]), *decoder.feed(stream[cut:])]

    assert events(MAX_EVENT_BYTES)[1] == b"next"
    with pytest.raises(ProviderError, match="an event of more than"):
        events(MAX_EVENT_BYTES + 1)
