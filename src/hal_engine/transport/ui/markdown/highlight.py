"""Highlights the syntax of code blocks."""

from functools import cache
from html import escape
from typing import NamedTuple

from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

from hal_engine.transport.ui.markdown.budget import Budget, too_much_work

# A regular expression holds the GIL while it runs, and a lexer's can backtrack for a long time. So only
# widely used lexers run, and only on code of an ordinary size and line length.
_MAX_CHARS, _MAX_LINE_CHARS = 20_000, 500
_LANGUAGES = frozenset(
    """bash c c# c++ cpp csharp css diff docker dockerfile go graphql hcl html ini java javascript js json jsx
    kotlin lua make makefile php powershell py python r rb ruby rust scala sh shell sql swift terraform toml
    ts tsx typescript xml yaml yml zsh""".split()  # noqa: SIM905
)
_CLASSES: tuple[tuple[token._TokenType, str], ...] = (
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    (token.String, "string"),
    (token.Number, "number"),
    (token.Name.Builtin, "number"),
    (token.Name.Attribute, "number"),
    (token.Name.Function, "name"),
    (token.Name.Class, "name"),
    (token.Name.Decorator, "name"),
    (token.Name.Tag, "name"),
    (token.Generic.Inserted, "string"),
    (token.Generic.Deleted, "removed"),
)
_MAX_RUN_LINES = 20

_lexers: dict[str, Lexer] = {}


class Run(NamedTuple):
    """Whole lines of code, highlighted together."""

    html: str
    lines: int
    is_unfinished: bool = False
    """Whether the lines end inside a string."""


Runs = dict[tuple[str, str], Run]
"""The runs that a streaming text has had highlighted, by their language and code."""


def highlight(code: str, language: str, budget: Budget) -> Run:
    """Return HTML whose text is exactly `code`. Code that is past a limit has no colours."""
    language, lines = language.lower(), code.count("\n")
    is_ordinary = len(code) <= _MAX_CHARS and max(map(len, code.split("\n"))) <= _MAX_LINE_CHARS
    if language not in _LANGUAGES or not is_ordinary:
        return Run(escape(code), lines)
    if language not in _lexers:
        if not budget.may_import:
            raise too_much_work()
        _lexers[language] = get_lexer_by_name(language)
    spans, name = [], None
    for _, kind, text in _lexers[language].get_tokens_unprocessed(code):
        budget.check_time()
        name = _class_of(kind)
        spans.append(f'<span class="{name}">{escape(text)}</span>' if name else escape(text))
    return Run("".join(spans), lines, is_unfinished=name == "string")


def highlight_growing(code: str, language: str, budget: Budget, known: Runs) -> list[Run]:
    """Highlight code that is still streaming, so that each line is lexed about once.

    A line is lexed alone when it is complete, or with those before it while a string is open. That can get a
    colour wrong, which the rendering of the whole text corrects.
    """
    *lines, last = code.split("\n")
    runs: list[Run] = []
    pending, run = "", Run("", 0)
    for line in lines:
        pending += line + "\n"
        key = language, pending
        run = known[key] = known.get(key) or highlight(pending, language, budget)
        if not run.is_unfinished or run.lines == _MAX_RUN_LINES:
            runs.append(run)
            pending, run = "", Run("", 0)
    return [*runs, Run(run.html + escape(last), run.lines)]


@cache
def _class_of(kind: token._TokenType) -> str | None:
    return next((name for family, name in _CLASSES if token.is_token_subtype(kind, family)), None)
