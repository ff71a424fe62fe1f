"""The checklists that the model gets, one for each kind of work that a plan can name."""

from collections.abc import Mapping, Sequence

from hal_engine.plugins.toolkit.plan.settings import PlanSettings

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


def checklists(settings: PlanSettings) -> dict[str, Sequence[str]]:
    """Return the checklists by kind. A configured list replaces the built-in one, or removes it if empty."""
    if settings.checklists is False:
        return {}
    return {kind: items for kind, items in {**_BUILT_IN, **settings.checklists}.items() if items}
