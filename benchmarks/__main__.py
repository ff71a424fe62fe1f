"""`python -m benchmarks`. Exits with 1 if a server could not be measured, but not for a missed target."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import uvloop

from benchmarks.bench import Workload
from benchmarks.catalog import SERVERS, Server
from benchmarks.chart import chart
from benchmarks.process import find_program
from benchmarks.report import report
from benchmarks.run import run
from benchmarks.workloads import WORKLOADS

T = TypeVar("T", Server, Workload)
_RESULTS = Path(__file__).parent / "results"


def _add_choice(parser: argparse.ArgumentParser, flag: str, known: Sequence[T], left_out: str = "") -> None:
    by_name = {each.name: each for each in known}
    names = ", ".join(by_name)

    def choose(given: str) -> list[T]:
        try:
            return [by_name[name.strip()] for name in given.split(",")]
        except KeyError as unknown:
            raise argparse.ArgumentTypeError(f"{unknown} is not one of: {names}") from None

    default = [each for each in known if each.name != left_out]
    shown = f"all but {left_out}" if left_out else "all"
    parser.add_argument(flag, type=choose, default=default, help=f"some of {names}, with commas ({shown})")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/performance.md.")
    _add_choice(parser, "--servers", SERVERS)
    # The bill takes minutes, and its figures do not depend on the machine.
    _add_choice(parser, "--work", WORKLOADS, left_out="bill")
    parser.add_argument("--rounds", type=int, default=3, help="the median of this many is reported (3)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's size (1)")
    parser.add_argument("--table", type=Path, default=_RESULTS / "table.md", help="where the tables go")
    parser.add_argument("--chart", type=Path, default=_RESULTS / "chart.svg", help="where the chart goes")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="py-spy's raw samples of HAL Engine")
    options = parser.parse_args()
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    if not any(server in workload.servers for workload in options.work for server in options.servers):
        parser.error("none of these workloads applies to any of these servers")
    if options.profile and not find_program("py-spy"):
        parser.error("--profile needs py-spy. Install it with: pip install py-spy")
    if sys.platform != "linux":
        parser.error("pinning processes and reading their CPU time needs Linux")
    return options


def main() -> int:
    options = _options()
    for path in filter(None, (options.table, options.chart, options.profile)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()  # A path that cannot be written fails now, not after the run.
    if options.profile:
        options.profile.write_text("")
    results = uvloop.run(run(options.work, options.servers, options.rounds, options.scale, options.profile))
    tables = report(results, options.rounds, options.scale)
    print(tables, end="")
    options.table.write_text(tables, encoding="utf-8")
    options.chart.write_text(chart(results), encoding="utf-8")
    return 1 if results.failures else 0


sys.exit(main())
