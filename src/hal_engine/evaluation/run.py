"""Runs every case against every config, and keeps the outcomes."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.core.messages import Usage
from hal_engine.evaluation.cases import Case, Expect
from hal_engine.evaluation.checks import check_calls, check_text, describe
from hal_engine.evaluation.file import CasesFile
from hal_engine.evaluation.judge import Judge
from hal_engine.evaluation.stage import Conversation, Exchange, Stage
from hal_engine.settings import Settings


@dataclass(frozen=True, slots=True)
class Run:
    """One conversation of a case. It has passed if it has no problems."""

    problems: list[str]
    exchanges: list[Exchange]
    usage: Usage
    seconds: float
    """How long the conversation took, without the judge."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """All the runs of one case against one config."""

    config: str
    path: Path
    case: Case
    repeat: int
    runs: list[Run] = field(default_factory=list)

    @property
    def passes(self) -> int:
        return sum(not run.problems for run in self.runs)

    @property
    def has_passed(self) -> bool:
        return self.passes / self.repeat >= self.case.min_pass_rate


async def evaluate(
    configs: Mapping[str, Settings],
    files: Sequence[CasesFile],
    outcomes: Sequence[Outcome],
    judge: Judge,
    jobs: int,
    on_run: Callable[[Outcome, Run], None],
) -> None:
    """Fill the outcomes with their runs. A bad config or case raises ConfigError before any model call."""
    stages = {name: Stage(settings) for name, settings in configs.items()}
    # The configs take turns, so that a vendor's slow minute counts against both.
    rounds = range(max(outcome.repeat for outcome in outcomes))
    pending = (outcome for number in rounds for outcome in outcomes if number < outcome.repeat)

    async def work() -> None:
        for outcome in pending:
            run = await _run(stages[outcome.config], outcome.case, judge)
            outcome.runs.append(run)
            on_run(outcome, run)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(judge.aclose)
        for name, stage in stages.items():
            try:
                await stack.enter_async_context(stage.running())
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None
        tools = {name for stage in stages.values() for name in stage.tools}
        agents = {name for stage in stages.values() for name in stage.agents}
        for file in files:
            file.check_names(tools, agents)
        async with asyncio.TaskGroup() as group:
            for _ in range(jobs):
                group.create_task(work())


async def _run(stage: Stage, case: Case, judge: Judge) -> Run:
    began = time.perf_counter()
    conversation = await stage.play(case)
    seconds = time.perf_counter() - began
    problems = [
        f"The case has no result for {describe(*call)}. Give one in tools or results, or allow the tool."
        for call in conversation.script.unscripted
    ]
    problems += [conversation.error] if conversation.error else await _problems(case, conversation, judge)
    return Run(problems, conversation.exchanges, conversation.usage, seconds)


async def _problems(case: Case, conversation: Conversation, judge: Judge) -> list[str]:
    exchanges = conversation.exchanges

    async def check(expect: Expect, first: int, end: int) -> list[str]:
        """Check the calls of the exchanges from `first` to `end`, and the answer of the last of them."""
        calls = [call for exchange in exchanges[first:end] for call in exchange.calls]
        objections = [await judge.objection(statement, exchanges[:end]) for statement in expect.judge]
        answer = exchanges[end - 1].answer
        return [*check_calls(expect, calls), *check_text(expect, answer), *filter(None, objections)]

    problems = []
    for index, message in enumerate(case.messages):
        problems += [f"Message {index + 1}: {each}" for each in await check(message.expect, index, index + 1)]
    return problems + await check(case.expect, 0, len(exchanges))
