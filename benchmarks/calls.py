"""Counts the server's function calls for a short turn, and compares the count with a stored baseline.

Unlike a time, the count repeats on a busy machine. It leaves out other threads, such as SQLite's, under
Python 3.11, and it always leaves out the work inside a function that is written in C.
"""

import argparse
import json
import platform
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.bench import open_bench
from benchmarks.catalog import HAL

_BASELINE = Path(__file__).with_name("calls.json")
_BATCHES, _TURNS = 30, 3
_RISE = 0.1


class Count(NamedTuple):
    calls: int
    python: str


async def count_calls() -> int:
    """The least of several batches, since timers add calls to a batch that the machine holds up."""
    async with open_bench() as bench, bench.fresh(HAL, users=_BATCHES * _TURNS, count_calls=True) as driver:
        url = f"{driver.process.url}/calls"
        await driver.visits(10)

        async def batch(turns: int) -> int:
            async with driver.clients(turns) as clients:
                await bench.number_at(url)
                for client in clients:
                    await client.ask(driver.question(20))
                return await bench.number_at(url)

        with_turns = min([await batch(_TURNS) for _ in range(_BATCHES)])
        for_counting = min([await batch(0) for _ in range(_BATCHES)])
    return round((with_turns - for_counting) / _TURNS)


def compare(now: Count, baseline: Count) -> str:
    change = (now.calls - baseline.calls) / baseline.calls
    lines = [
        f"A short turn makes {now.calls:,} function calls on Python {now.python}.",
        f"The baseline is {baseline.calls:,} on Python {baseline.python}, so the change is {change:+.1%}.",
    ]
    if now.python.split(".")[:2] != baseline.python.split(".")[:2]:
        lines.append("These versions of Python count differently, so the change may not be HAL Engine's.")
    if change >= _RISE:
        lines.append(
            f"WARNING: the count has risen by {_RISE:.0%} or more. "
            "Find the cause, or accept it with: make calls ARGS=--update"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--update", action="store_true", help="store this count as the baseline")
    options = parser.parse_args()
    now = Count(uvloop.run(count_calls()), platform.python_version())
    print(compare(now, Count(**json.loads(_BASELINE.read_text()))))
    if options.update:
        _BASELINE.write_text(json.dumps(now._asdict()) + "\n")
        print("This count is now the baseline.")


if __name__ == "__main__":
    main()
