"""Every workload, and the servers that it applies to."""

from benchmarks.bench import Workload
from benchmarks.catalog import BILLED, COMPARED, HAL, NO_WINDOW, NODE, PYTHON_PEERS, RELAY, SERVERS, VENDORS
from benchmarks.workloads import bill, footprint, growth, page, streams

WORKLOADS = (
    Workload("paced", streams.paced, COMPARED),
    Workload("short", streams.short, SERVERS),
    Workload("burst", streams.burst, SERVERS),
    Workload("crowd", streams.crowd, COMPARED, once=PYTHON_PEERS),
    Workload("watchers", streams.watchers, (HAL, NO_WINDOW)),
    Workload("page", page.page, (HAL,)),
    Workload("length", growth.length, (HAL,)),
    Workload("history", growth.history, (HAL,)),
    Workload("sessions", growth.sessions, (HAL,), once=SERVERS),
    Workload("idle", footprint.idle, (HAL, RELAY, NODE), once=SERVERS),
    Workload("churn", footprint.churn, (HAL,), once=SERVERS),
    Workload("start-up", footprint.start_up, (*COMPARED, *VENDORS), once=SERVERS),
    Workload("bill", bill.long_chats, BILLED, once=SERVERS),
)
