"""Every workload, and the servers that it applies to."""

from benchmarks.bench import Workload
from benchmarks.catalog import COMPARED, HAL, NO_WINDOW, NODE, RELAY, SERVERS, VENDORS
from benchmarks.workloads import footprint, growth, streams

WORKLOADS = (
    Workload("paced", streams.paced, (*COMPARED, *VENDORS)),
    Workload("short", streams.short, SERVERS),
    Workload("burst", streams.burst, SERVERS),
    Workload("crowd", streams.crowd, COMPARED),
    Workload("watchers", streams.watchers, (HAL, NO_WINDOW)),
    Workload("length", growth.length, (HAL,)),
    Workload("history", growth.history, (HAL,)),
    Workload("sessions", growth.sessions, (HAL,), once=True),
    Workload("idle", footprint.idle, (HAL, RELAY, NODE), once=True),
    Workload("churn", footprint.churn, (HAL,), once=True),
    Workload("start-up", footprint.start_up, (*COMPARED, *VENDORS), once=True),
)
