"""Turns outcomes into text for a person, and into JUnit XML for a CI server."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mean
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hal_engine.core.messages import Usage
from hal_engine.core.text import one_line, printable
from hal_engine.evaluation.checks import describe
from hal_engine.evaluation.run import Outcome, Run

_SHOWN_CHARS = 1_000


def explanation(outcome: Outcome) -> Iterator[str]:
    """The lines that say why runs failed: each problem once, and then the first failed conversation."""
    failed = [run for run in outcome.runs if run.problems]
    for problem, count in Counter(each for run in failed for each in dict.fromkeys(run.problems)).items():
        yield printable(problem) + (f" ({count} of {outcome.repeat} runs)" if outcome.repeat > 1 else "")
    for run in failed[:1]:
        yield from (f"  {printable(one_line(line, _SHOWN_CHARS))}" for line in _transcript(run))


def summary(by_config: Sequence[Sequence[Outcome]]) -> Iterator[list[str]]:
    """The rows of a table with a column for each config: one row for each case, and then the totals."""
    for outcomes in zip(*by_config, strict=True):
        marks = (f"{'pass' if o.has_passed else 'FAIL'} {o.passes}/{o.repeat}" for o in outcomes)
        yield [printable(outcomes[0].case.name), *marks]
    totals = [*map(_totals, by_config)]
    for label in totals[0]:
        yield [label, *(each[label] for each in totals)]


def junit(by_config: Sequence[Sequence[Outcome]]) -> bytes:
    """A test suite for each config, and a test for each case, however often it was repeated."""
    root = Element("testsuites", _counts([outcome for outcomes in by_config for outcome in outcomes]))
    for outcomes in by_config:
        config = printable(outcomes[0].config)
        suite = SubElement(root, "testsuite", _counts(outcomes), name=config)
        properties = SubElement(suite, "properties")
        for name, value in _totals(outcomes).items():
            SubElement(properties, "property", name=name, value=value)
        for outcome in outcomes:
            path, name = printable(outcome.path), printable(outcome.case.name)
            test = SubElement(suite, "testcase", name=name, classname=f"{config}: {path}", file=path)
            test.set("time", _counts([outcome])["time"])
            if lines := [*explanation(outcome)]:
                tag, attributes = (
                    ("system-out", {}) if outcome.has_passed else ("failure", {"message": lines[0]})
                )
                SubElement(test, tag, attributes).text = "\n".join(lines)
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def dollars(usage: Usage) -> str:
    return "unknown" if usage.cost is None else f"${usage.cost:.6f}"


def _totals(outcomes: Sequence[Outcome]) -> dict[str, str]:
    runs = [run for outcome in outcomes for run in outcome.runs]
    passes, usage = sum(not run.problems for run in runs), sum((run.usage for run in runs), Usage())
    return {
        # The rate is rounded down, so that 100% means every run.
        "Pass rate": f"{100 * passes // len(runs)}% ({passes}/{len(runs)})",
        "Cost": dollars(usage),
        "Tokens": f"{usage.total_tokens:,}",
        "Time per run": f"{mean(run.seconds for run in runs):.2f} s",
    }


def _counts(outcomes: Sequence[Outcome]) -> dict[str, str]:
    return {
        "tests": str(len(outcomes)),
        "failures": str(sum(not outcome.has_passed for outcome in outcomes)),
        "errors": "0",
        "time": f"{sum(run.seconds for outcome in outcomes for run in outcome.runs):.3f}",
    }


def _transcript(run: Run) -> Iterator[str]:
    for exchange in run.exchanges:
        yield f"user: {exchange.message}"
        for call in exchange.calls:
            result = call.end.content if call.end else "(still waiting)"
            label = "call" if call.is_accepted else "refused call"
            yield f"{label}: {describe(call.name, call.arguments)} -> {result}"
        yield f"assistant: {exchange.answer}"
