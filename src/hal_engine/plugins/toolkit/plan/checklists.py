"""The checklists that the model gets, one for each kind of work that a plan can name."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from pydantic import TypeAdapter

from hal_engine.callbacks import call
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.plugins.toolkit.plan.settings import Checklist, PlanSettings

_SUPPLY_SECONDS = 5
_CHECKLIST = TypeAdapter[list[str]](Checklist)
_BUILT_IN: Mapping[str, Sequence[str]] = {
    "coding": (
        "Read the code and its tests before you change them, and follow their conventions.",
        "Reproduce a bug first, then fix its cause.",
        "Make the smallest change that does the whole job, including bad and empty input.",
        "Run the tests. Report what you ran, and what you could not check.",
    ),
    "writing": (
        "Settle who will read it, and what they should know or do afterwards.",
        "Lead with the main point, and give each paragraph one job.",
        "Prefer plain words and concrete examples. Invent no fact or quotation.",
        "Reread it against the length, tone and format that were asked for, and cut what adds nothing.",
    ),
    "research": (
        "Split the question into claims that can be checked.",
        "Open primary sources, and note their dates. A search snippet is only a lead.",
        "Confirm what matters in a second, independent source, and look for evidence against it.",
        "Cite only what you read. Keep findings, inferences and open questions apart.",
    ),
    "analysis": (
        "State the question, and the decision that rests on it.",
        "Inspect the data first: units, period, gaps, duplicates and outliers.",
        "Compute with a tool if you have one, and check the key figure a second way.",
        "Give the result with its assumptions and uncertainty. A correlation does not show a cause.",
    ),
}


class Checklists:
    def __init__(self, settings: PlanSettings) -> None:
        lists = {} if settings.checklists is False else {**_BUILT_IN, **settings.checklists}
        self._lists = {kind: items for kind, items in lists.items() if items}
        self._supply = settings.supply_checklist
        self.kinds = list(self._lists)
        """The kinds that a model may name. An empty list in the settings removes a built-in one."""

    async def lines(self, kinds: Iterable[str], user: User) -> list[str]:
        """Return the checklists of these kinds as lines of a prompt."""
        lines = []
        for kind in kinds:
            if kind in self._lists and (items := await self._items(kind, user)):
                lines += [f"Checklist for {kind}:", *(f"- {item}" for item in items)]
        return lines

    async def _items(self, kind: str, user: User) -> Sequence[str]:
        """Return the supplied checklist, or the configured one if the function gives none or fails."""
        if self._supply:
            try:
                async with asyncio.timeout(_SUPPLY_SECONDS):
                    supplied = await call(self._supply, kind, user)
                if supplied is not None:
                    return _CHECKLIST.validate_python(supplied)
            except Exception as error:
                log_failure("toolkit.plan.supply_checklist", error)
        return self._lists[kind]
