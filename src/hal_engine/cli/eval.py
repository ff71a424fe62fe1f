"""The `hal eval` command: its options, and what it prints."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hal_engine.cli.logs import set_up_logging
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import printable

if TYPE_CHECKING:
    from hal_engine.evaluation.run import Outcome, Run


def evaluate(
    target: Annotated[str, typer.Argument(metavar="CONFIG", help="A config file, or module:engine.")],
    paths: Annotated[list[Path], typer.Argument(metavar="CASES...", help="Files of cases, in YAML or JSON.")],
    against: Annotated[
        str | None, typer.Option(metavar="CONFIG", help="Run the cases on this config too, and compare.")
    ] = None,
    repeat: Annotated[int, typer.Option(min=1, max=1_000, help="How often each case runs.")] = 1,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Only the cases whose name holds this.")] = "",
    judge: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that judges: TYPE:MODEL, or a config file.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="How many conversations run at once.")] = 4,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML here.")] = None,
) -> None:
    """Run conversations against a config and check the answers. No tool runs unless a case allows it."""
    from hal_engine.cli.target import model_of, settings_of
    from hal_engine.evaluation import report, run
    from hal_engine.evaluation.file import CasesFile
    from hal_engine.evaluation.judge import Judge

    os.environ.setdefault("LOG_LEVEL", "warning")
    set_up_logging()
    if against == target:
        raise ConfigError("--against names the same config. To see how much runs differ, use --repeat.")
    if junit:
        _check_report_path(junit)
    files = [CasesFile.read(path) for path in dict.fromkeys(paths)]
    configs = {name: settings_of(name) for name in filter(None, (target, against))}
    outcomes = [
        run.Outcome(config, file.path, case, case.repeat or repeat)
        for file in files
        for case in file.cases
        if only.casefold() in case.name.casefold()
        for config in configs
    ]
    if not outcomes:
        raise ConfigError(f"No case has {only!r} in its name.")
    try:
        grader = Judge(model_of(judge) if judge else configs[target].provider)
    except ConfigError as error:
        raise ConfigError(f"{'--judge' if judge else target}: {error}") from None
    with _progress(sum(outcome.repeat for outcome in outcomes)) as on_run:
        asyncio.run(run.evaluate(configs, files, outcomes, grader, jobs, on_run))

    by_config = [[outcome for outcome in outcomes if outcome.config == name] for name in configs]
    failed = [outcome for outcome in outcomes if not outcome.has_passed]
    for outcome in failed:
        print(f"FAIL {_label(outcome)}", *report.explanation(outcome), sep="\n  ", end="\n\n")
    _print_table([["Case", *map(printable, configs)], *report.summary(by_config)], len(by_config[0]))
    if grader.usage.total_tokens:
        print(f"\nThe judge used {grader.usage.total_tokens:,} tokens. Cost: {report.dollars(grader.usage)}")
    if junit:
        with _writing(junit):
            junit.write_bytes(report.junit(by_config))
    if failed:
        raise typer.Exit(1)


def _check_report_path(path: Path) -> None:
    """Fail before any model is paid for, and leave no report of an earlier run for CI to find."""
    if path.suffix.lower() != ".xml":
        raise ConfigError(f"--junit overwrites its file, so the name must end in .xml, unlike {path}.")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"--junit: cannot write {path}: {error.strerror}.") from None


@contextmanager
def _progress(total: int) -> Iterator[Callable[["Outcome", "Run"], None]]:
    """Print a line on standard error for each run, and on a terminal a bar below them."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task("Evaluating", total=total)

        def on_run(outcome: "Outcome", run: "Run") -> None:
            bar.advance(task)
            place = f"[{bar.tasks[0].completed:.0f}/{total}]"
            mark = "FAIL" if run.problems else "pass"
            print(place, mark, _label(outcome), f"{run.seconds:.1f} s", file=sys.stderr)

        yield on_run


def _label(outcome: "Outcome") -> str:
    return printable(f"{outcome.case.name} ({outcome.config})")


def _print_table(rows: Sequence[Sequence[str]], case_count: int) -> None:
    """The table is the same in a CI log as on a terminal, so nothing is wrapped to a guessed width."""
    from rich.cells import cell_len, set_cell_size

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        print(
            "   ".join(map(set_cell_size, row, widths)).rstrip(), end="\n\n" if number == case_count else "\n"
        )
