"""What one user's worst input costs the server and its other users, at full size and default limits."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from tests.support.fairness.harness import Cost, measured_server
from tests.support.fairness.inputs import CASES, MAX_HELD_MS, MAX_MEMORY_MB, Case


async def measure(case: Case) -> Cost:
    with tempfile.TemporaryDirectory() as directory:
        async with measured_server(Path(directory), store=case.store) as server:
            return await server.measure(case, is_full_size=True)


def figure(value: float, target: float) -> str:
    return f"{value:,.0f}" if value <= target else f"**{value:,.0f}**"


def main() -> int:
    """Prints a table. The status is 1 if a target is missed, or if an input gets a wrong answer."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("inputs", nargs="*", help=f"by default all: {', '.join(CASES)}")
    names = parser.parse_args().inputs or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no input {', '.join(sorted(unknown))}")
    print("| Input | Loop held, ms | Memory added, MB | Another's slowest turn, ms |\n|---|--:|--:|--:|")
    has_failed = False
    for name in names:
        case = CASES[name]
        cost = asyncio.run(measure(case))
        held, memory = figure(cost.held_ms, MAX_HELD_MS), figure(cost.memory_mb, MAX_MEMORY_MB)
        print(f"| {case.title} | {held} | {memory} | {cost.slowest_turn_ms:,.0f} |", flush=True)
        if not case.accepts(cost.outcomes):
            print(f"{name} should get {sorted(case.expected)}, not {dict(cost.outcomes)}", file=sys.stderr)
            has_failed = True
        has_failed |= cost.held_ms > MAX_HELD_MS or cost.memory_mb > MAX_MEMORY_MB
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
