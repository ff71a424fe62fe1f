"""Runs workloads in interleaved rounds, and keeps their figures and failures."""

import asyncio
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.bench import Bench, Workload, open_bench
from benchmarks.catalog import Server
from benchmarks.process import Failure

_LONGEST_SECONDS = 600


@dataclass
class Results:
    rounds: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By label, then by server."""
    failures: dict[tuple[str, str], str] = field(default_factory=dict)
    """By server and workload."""

    def medians(self, label: str) -> dict[str, float]:
        return {server: statistics.median(values) for server, values in self.rounds.get(label, {}).items()}


async def run(
    workloads: Sequence[Workload], servers: Sequence[Server], rounds: int, scale: float, profile: Path | None
) -> Results:
    results = Results()
    async with open_bench(scale, profile) as bench:
        for workload in workloads:
            chosen = [server for server in servers if server in workload.servers]
            started_at = time.perf_counter()
            await _measure(bench, workload, chosen, rounds, results)
            print(f"{workload.name:9} took {time.perf_counter() - started_at:.0f} s", file=sys.stderr)
    return results


async def _measure(
    bench: Bench, workload: Workload, servers: Sequence[Server], rounds: int, results: Results
) -> None:
    """A server that fails in any round gets no figure for the workload."""
    taken = {server.name: [] for server in servers}
    for server in [*servers] * rounds:
        if server.name not in taken or (server in workload.once and taken[server.name]):
            continue
        try:
            async with asyncio.timeout(_LONGEST_SECONDS):
                figures = await workload.measure(bench, server)
            taken[server.name].append(figures)
            outcome = "; ".join(f"{label}: {value:.2f}" for label, value in figures.items())
        except* (Failure, aiohttp.ClientError, OSError) as errors:
            cause = errors.exceptions[0]
            outcome = results.failures[server.name, workload.name] = str(cause) or type(cause).__name__
            del taken[server.name]
        print(f"{workload.name:9} {server.name:14} {outcome}", file=sys.stderr, flush=True)
    for name, each_round in taken.items():
        for label in each_round[0]:
            results.rounds.setdefault(label, {})[name] = [figures[label] for figures in each_round]
