"""Every workload, and the servers that it applies to."""

from benchmarks.bench import Workload
from benchmarks.catalog import (
    BILLED,
    COMPARED,
    HAL,
    NO_WINDOW,
    NODE,
    ONE_PROCESS,
    PEERS,
    PYTHON_PEERS,
    RELAY,
    SERVERS,
    TWO_WORKERS,
    VENDORS,
)
from benchmarks.workloads import bill, capacity, features, footprint, growth, page, rejoin, streams

WORKLOADS = (
    Workload("paced", streams.paced, COMPARED),
    Workload("short", streams.short, ONE_PROCESS),
    Workload("tool", streams.tool, (HAL, *PEERS), once=PYTHON_PEERS),
    Workload("features", features.features, (HAL,)),
    Workload("burst", streams.burst, ONE_PROCESS, once=PYTHON_PEERS),
    Workload("crowd", streams.crowd, COMPARED, once=PYTHON_PEERS),
    Workload("watchers", streams.watchers, (HAL, NO_WINDOW)),
    Workload("page", page.page, (HAL,)),
    Workload("length", growth.length, (HAL,)),
    Workload("capacity", capacity.capacity, (HAL, TWO_WORKERS, *PEERS), once=SERVERS),
    Workload("rejoin", rejoin.rejoin, (HAL,), once=SERVERS),
    Workload("history", growth.history, (HAL,)),
    Workload("sessions", growth.sessions, (HAL,), once=SERVERS),
    Workload("idle", footprint.idle, (HAL, RELAY, NODE), once=SERVERS),
    Workload("churn", footprint.churn, (HAL,), once=SERVERS),
    Workload(
        "start-up", footprint.start_up, (*COMPARED, *VENDORS), once=(NO_WINDOW, *PYTHON_PEERS, *VENDORS)
    ),
    Workload("bill", bill.long_chats, BILLED, once=SERVERS),
)
