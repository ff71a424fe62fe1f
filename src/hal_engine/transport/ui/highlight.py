"""Highlights the syntax of code blocks."""

import time
from html import escape

from pygments import token
from pygments.lexers import get_lexer_by_name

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


def highlight(code: str, language: str, deadline: float) -> str:
    """Return HTML whose text is exactly `code`. Past a limit or the monotonic `deadline`, it is plain."""
    is_ordinary = len(code) <= _MAX_CHARS and max(map(len, code.split("\n"))) <= _MAX_LINE_CHARS
    if language.lower() not in _LANGUAGES or not is_ordinary:
        return escape(code)
    spans = []
    for _, kind, text in get_lexer_by_name(language).get_tokens_unprocessed(code):
        if time.monotonic() > deadline:
            return escape(code)
        name = next((name for family, name in _CLASSES if token.is_token_subtype(kind, family)), None)
        spans.append(f'<span class="{name}">{escape(text)}</span>' if name else escape(text))
    return "".join(spans)
