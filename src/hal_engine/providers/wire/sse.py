"""Splits a stream of server-sent events, and extracts the data of each."""

from hal_engine.providers.wire.failures import too_large

MAX_EVENT_BYTES = 4 * 1024 * 1024


class EventDecoder:
    """Returns only each event's data, since every vendor repeats the event's name there.

    Lines may end in LF or CRLF.
    """

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, received: bytes) -> list[bytes]:
        """The events that these bytes complete. Raises ProviderError if one outgrows the limit."""
        received = received.replace(b"\r", b"")
        if self._pending:
            searched = len(self._pending) - 1
            self._pending += received
            if len(self._pending) <= MAX_EVENT_BYTES and self._pending.find(b"\n\n", searched) < 0:
                return []
            received = bytes(self._pending)
            self._pending.clear()
        events = received.split(b"\n\n")
        if len(received) > MAX_EVENT_BYTES and any(len(e.rstrip(b"\n")) > MAX_EVENT_BYTES for e in events):
            raise too_large(f"an event of more than {MAX_EVENT_BYTES} bytes")
        self._pending += events.pop()
        return [
            data
            for event in events
            if (data := event[6:] if event[:6] == b"data: " and b"\n" not in event else _data(event))
        ]


def _data(event: bytes) -> bytes:
    lines = event.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    return b"\n".join(line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:"))
