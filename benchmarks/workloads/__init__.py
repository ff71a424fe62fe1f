"""Every workload, and the servers that it applies to."""

from benchmarks.bench import Workload
from benchmarks.catalog import COMPARED, HAL, NO_WINDOW, SERVERS
from benchmarks.workloads import streams

WORKLOADS = (
    Workload("paced", streams.paced, COMPARED),
    Workload("short", streams.short, SERVERS),
    Workload("burst", streams.burst, SERVERS),
    Workload("crowd", streams.crowd, COMPARED),
    Workload("watchers", streams.watchers, (HAL, NO_WINDOW)),
)
