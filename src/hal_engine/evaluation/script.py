"""What the world does in one run of a case: the tools' results, and people's decisions."""

from collections import Counter

from hal_engine.core.text import JsonObject
from hal_engine.core.tool import DELEGATE, ToolResult, is_among
from hal_engine.evaluation.cases import Approval, Case, includes

NOT_RUN = ToolResult("This tool is not available now, so the call was not made.", is_error=True)


class Script:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._used: set[int] = set()
        self._asked = Counter[str]()
        self.unscripted: list[tuple[str, JsonObject]] = []
        """The calls for which the case had no result."""

    def runs_for_real(self, name: str, arguments: JsonObject) -> bool:
        """Delegation needs no permission, since the child's own tools come back to this script."""
        is_scripted = name in self._case.tools or self._fitting(name, arguments)
        return not is_scripted and is_among(name, [DELEGATE, *self._case.allow])

    def result(self, name: str, arguments: JsonObject) -> ToolResult:
        """The first of `results` that fits and is unused, or else that of `tools`, or else the last again."""
        fitting = self._fitting(name, arguments)
        unused = [index for index in fitting if index not in self._used]
        if not unused and name in self._case.tools:
            return ToolResult(self._case.tools[name])
        if not fitting:
            self.unscripted.append((name, arguments))
            return NOT_RUN
        index = unused[0] if unused else fitting[-1]
        self._used.add(index)
        given = self._case.results[index]
        return ToolResult(
            given.error or given.returns,
            is_error=given.error is not None,
            display=given.display,
            suppress_response=given.suppress_response,
        )

    def approval(self, name: str) -> Approval:
        """The next decision on a call of this tool. The last one of a list repeats."""
        given = self._case.approvals.get(name, "allow")
        self._asked[name] += 1
        return given if isinstance(given, str) else given[min(self._asked[name], len(given)) - 1]

    def _fitting(self, name: str, arguments: JsonObject) -> list[int]:
        results = enumerate(self._case.results)
        return [i for i, each in results if each.tool == name and includes(arguments, each.arguments)]
