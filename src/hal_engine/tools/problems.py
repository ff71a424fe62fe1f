"""Words what is wrong with a value, briefly enough to show a model."""

from pydantic import ValidationError

PROBLEMS_SHOWN = 5


def describe(error: ValidationError) -> str:
    problems = error.errors()[:PROBLEMS_SHOWN]
    return "; ".join(f"{'.'.join(map(str, problem['loc'])) or '$'}: {problem['msg']}" for problem in problems)
