"""What HAL Engine must reach, as ratios between figures of one run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.catalog import HAL, NO_WINDOW, NODE, PYTHON_PEERS, RELAY, Server
from benchmarks.run import Results
from benchmarks.workloads import bill, footprint, growth, page, rejoin, streams

_FLAT = 1.25
"""Smaller differences are within the noise of a shared machine."""


class Target(NamedTuple):
    name: str
    label: str
    most: float
    against: Sequence[Server] | str | None
    """The best of these servers, another figure of the same server, or nothing if the figure is a ratio."""
    server: Server = HAL

    def ratio(self, results: Results) -> float | None:
        """None unless every figure was measured: the best of some peers is not the best peer."""
        if self.against is None:
            others = [1.0]
        elif isinstance(self.against, str):
            others = [results.medians(self.against).get(self.server.name)]
        else:
            others = [results.medians(self.label).get(other.name) for other in self.against]
        ours = results.medians(self.label).get(self.server.name)
        return ours / min(others) if ours is not None and all(others) else None


def _tenfold(name: str, labels: Mapping[int, str], most: float = _FLAT) -> Target:
    small, large = labels.values()
    return Target(name, large, most, small)


TARGETS = (
    Target("Paced CPU ÷ the relay's", streams.PACED, 0.8, [RELAY]),
    Target("Paced CPU with no delta window ÷ the relay's", streams.PACED, 1.3, [RELAY], NO_WINDOW),
    Target("Paced CPU ÷ Node's", streams.PACED, 1, [NODE]),
    Target("Paced CPU ÷ the best Python peer's", streams.PACED, 1 / 3, PYTHON_PEERS),
    Target("Short turn CPU ÷ the relay's", streams.SHORT, 3, [RELAY]),
    Target("Short turn CPU ÷ Node's", streams.SHORT, 1, [NODE]),
    Target("Short turn CPU ÷ the best Python peer's", streams.SHORT, 0.5, PYTHON_PEERS),
    Target("Burst CPU ÷ the relay's", streams.BURST, 1, [RELAY]),
    Target("200 streams: first token p99 ÷ Node's", streams.FIRST_TOKEN, 0.5, [NODE]),
    Target("200 streams: answer time p99 ÷ the ideal", streams.ANSWER_TIME, 1.05, None),
    Target(
        "HTTP turn CPU ÷ a socket turn's, after 200 entries",
        growth.HTTP_TURN[200],
        1.5,
        growth.SOCKET_TURN[200],
    ),
    Target("Start-up to first answer ÷ the relay's", footprint.START_UP, 2, [RELAY]),
    Target("Bytes to rejoin: 20,000 entries ÷ 200", rejoin.BYTES[20_000], 2, rejoin.BYTES[200]),
    *(
        Target(f"Chat page CPU ÷ a bare socket's, {case}", page.ON_PAGE[case], 1.3, page.ON_SOCKET[case])
        for case in page.CASES
    ),
    Target("Idle socket's memory ÷ the relay's", footprint.IDLE_MEMORY, 1.5, [RELAY]),
    Target("Store reads: 10,000 idle sockets ÷ 10", footprint.IDLE_READS, _FLAT, footprint.FEW_IDLE_READS),
    Target(
        "Store reads: 2,000 rejoined ÷ 10 idle", footprint.REJOINED_READS, _FLAT, footprint.FEW_IDLE_READS
    ),
    _tenfold("Socket turn CPU: 2,000 entries ÷ 200", growth.SOCKET_TURN, 1.5),
    _tenfold("HTTP turn CPU: 2,000 entries ÷ 200", growth.HTTP_TURN, 1.5),
    _tenfold("Listing CPU: 5,000 sessions ÷ 500", growth.LISTING),
    _tenfold("Idle CPU: 5,000 sessions ÷ 500", growth.SWEEPING),
    _tenfold("CPU per token: 10,000 tokens ÷ 1,000", growth.LENGTH),
    Target(
        "Memory: after 20,000 visits ÷ 10,000", footprint.MEMORY_AFTER[4], 1.05, footprint.MEMORY_AFTER[2]
    ),
    *(
        Target(label, label, most, None)
        for label, most in zip(bill.NEW_BYTES.values(), (10, 20), strict=True)
    ),
)
