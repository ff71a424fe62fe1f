"""A run's results as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.catalog import COMPARED, HAL, NO_WINDOW, STORES, TWO_WORKERS, VENDORS
from benchmarks.run import Results
from benchmarks.targets import TARGETS
from benchmarks.workloads.capacity import HELD


def report(results: Results, rounds: int, scale: float) -> str:
    failures = [
        f"- **{server}** has no figure for {work}: {' '.join(cause.split())}"
        for (server, work), cause in results.failures.items()
    ]
    parts = (
        f"{_hardware()}. Rounds: {rounds}. Lower is better, except for the streams held.",
        f"Sizes are {scale:g} times those in the labels." if scale != 1 else "",
        _targets(results),
        *_figures(results),
        _shared_core(results),
        "\n".join(failures),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _targets(results: Results) -> str:
    rows = []
    for target in TARGETS:
        if target.label in results.rounds:
            ours = target.ratio(results)
            verdict = "not measured" if ours is None else "yes" if ours <= target.most else "**no**"
            rows.append([target.name, f"{target.most:.3g}", _ratio(ours), verdict])
    return _table(["Target", "At most", "Measured", "Met"], rows)


def _figures(results: Results) -> Iterable[str]:
    """What was measured on other servers too, then on each adapter and store, then on ours alone."""
    ours = [HAL.name, NO_WINDOW.name]
    peers = [server.name for server in COMPARED if not server.is_ours]
    variants = [server.name for server in (*VENDORS, *STORES)]

    def measured_on(names: Sequence[str]) -> list[str]:
        return [label for label, by_server in results.rounds.items() if by_server.keys() & names]

    compared, varied = measured_on(peers), measured_on(variants)
    yield _grid(results, compared, [*ours, TWO_WORKERS.name, *peers])
    yield _grid(results, varied, [HAL.name, *variants])
    alone = [label for label in measured_on([*ours, TWO_WORKERS.name]) if label not in compared]
    yield _grid(results, alone, [*ours, TWO_WORKERS.name])


def _shared_core(results: Results) -> str:
    """Say so if a server had no core to itself."""
    cores = len(os.sched_getaffinity(0))
    if cores == 1:
        return "There was only one core, so every server shared it with the driver and the model."
    if cores <= TWO_WORKERS.workers and TWO_WORKERS.name in results.medians(HELD):
        return (
            f"{TWO_WORKERS.name} shared one of its two cores with the driver and the model, "
            "so its figure is less than two free cores would hold."
        )
    return ""


def _grid(results: Results, labels: Sequence[str], servers: Sequence[str]) -> str:
    medians = {label: results.medians(label) for label in labels}
    shown = [server for server in servers if any(server in row for row in medians.values())]
    rows = [[label, *(number(row[s]) if s in row else "" for s in shown)] for label, row in medians.items()]
    return _table(["Figure", *shown], rows)


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *rows)) if rows else ""


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _hardware() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = named[1] if named else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {memory:.0f} GiB, Linux, Python {platform.python_version()}"
