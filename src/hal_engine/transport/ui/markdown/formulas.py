"""Tells formulas from prices and other text, and typesets them as MathML."""

import re
import time
from functools import lru_cache
from html import escape
from itertools import accumulate
from typing import NamedTuple

from math_core import LatexError, LatexToMathML

MAX_FORMULA_CHARS = 4_000
# The converter recurses in native code, where a stack overflow would end the process.
_MAX_DEPTH, _MAX_COMMANDS = 30, 300
_SAFE_BRACKETS, _BRACKETS_PER_TRIAL, _TRIAL_SECONDS = 8, 3, 0.01

_CLOSERS = {"$": "$", "$$": "$$", "\\(": "\\)", "\\[": "\\]"}
_CODE = re.compile("`|~~~")
_BLANK_LINE = re.compile(r"\n[ \t>]*\n")
_LINE_START = re.compile(r"[ \t>]*(?:(?:[-*+]|\d+[.)]) +)?")
_TEX = re.compile(r"\\[a-zA-Z]|[\^_]")
_OPERATOR = re.compile(r"\\[a-zA-Z]|[\^_=+<>]")
_WORD = re.compile(r"\s[^\W\d]{2}|[^\W\d]{2}\s|[\u3000-\u9fff\uff00-\uffef]")
_BRACKETED = re.compile(r"\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]|\\\|")


class Formula(NamedTuple):
    end: int | None = None
    """Where it ends in the text. None if the opener begins no formula."""
    may_close: bool = False
    """Whether the text is streaming, and the closer may still come."""


def find_formula(text: str, start: int, opener: str, *, is_streaming: bool) -> Formula:
    """Judge the `$`, `$$`, `\\(`, `\\[` or `\\begin{…}` at `start`."""
    is_environment = opener.startswith("\\begin")
    closer = opener.replace("begin", "end", 1) if is_environment else _CLOSERS.get(opener)
    before = text[max(0, start - 200) : start].rpartition("\n")[2]
    begins_line = bool(_LINE_START.fullmatch(before))
    if not closer or (is_environment and not begins_line):
        return Formula()
    inside = start + len(opener)
    rest = text[inside : inside + MAX_FORMULA_CHARS]
    is_block = begins_line and opener != "$" and (is_environment or not rest.partition("\n")[0].strip())
    reach = _CODE.split(rest, 1)[0]
    paragraph = _BLANK_LINE.split(reach, 1)[0]
    if opener == "$":
        reach = reach.partition("\n")[0]
    elif not is_block:
        reach = paragraph
    if (length := _find_unescaped(reach, closer)) is not None:
        end = inside + length + len(closer)
        is_formula = _is_formula(opener, reach[:length], before, text[end : end + 1])
        return Formula(end if is_formula else None)
    may_close = is_streaming and inside + len(reach) == len(text)
    # A displayed formula that has no closer is still kept from the parser, which would drop its signs.
    if is_block or (begins_line and opener in ("$$", "\\[") and _TEX.search(paragraph)):
        return Formula(inside + len((reach if may_close else paragraph).rstrip(" \t\n>")), may_close)
    return Formula(None, may_close)


def _find_unescaped(text: str, closer: str) -> int | None:
    position = -1
    while (position := text.find(closer, position + 1)) >= 0:
        if (position - len(text[:position].rstrip("\\"))) % 2 == 0:
            return position
    return None


def _is_formula(opener: str, body: str, before: str, following: str) -> bool:
    """Whether what stands between an opener and its closer is TeX. `before` is the start of the line."""
    if not body.strip():
        return False
    if opener == "\\[":  # These are also Markdown's escaped brackets, as in the citation \[1\].
        return body[0].isspace() or bool(_OPERATOR.search(body)) or not (before + following).strip()
    if not opener.startswith("$"):
        return True
    if following == "$" or (before.lstrip(" >").startswith("|") and _crosses_cells(body)):
        return False
    is_sentence = bool(_WORD.search(body)) and not _OPERATOR.search(body)
    if opener == "$$":
        return not is_sentence or not (before + following).strip()
    touches_word = any(c.isascii() and c.isalnum() for c in before[-1:] + following) or following == "{"
    if touches_word or (is_sentence and body[0].isdigit()):
        return False
    if body[0].isspace() and body[-1].isspace():
        return bool(_TEX.search(body)) or (len(body.strip()) == 1 and body.strip().isalpha())
    return body == body.strip() and body[-1] not in "(/"


def _crosses_cells(body: str) -> bool:
    """Whether a bar in a table's row ends a cell, unlike those of `|x|` and `P(a | b)`."""
    bare = _BRACKETED.sub("", body)
    return "\n" in body or " | " in bare or bare.count("|") % 2 == 1


_CONVERTER = LatexToMathML(
    annotation=True,
    allow_unreliable_rendering=True,
    fancy_error=False,
    macros={"substack": r"\begin{subarray}{c}#1\end{subarray}", "mbox": r"\text{#1}"},
)
_DELIMITED = re.compile(
    r"\$\$(?P<display>.+)\$\$|\\\[(?P<bracket>.+)\\\]|(?P<environment>\\begin.+)|\$([^$].*)\$|\\\((.+)\\\)",
    re.DOTALL,
)
_DEFINITION = re.compile(r"\\(?:[gex]?def|let|futurelet|[a-z]*command|[a-z]*environment|Declare)", re.ASCII)
"""A macro that doubles its argument and calls itself would take all memory."""
_NESTING = re.compile(r"(\{|\\left\b|\\begin\b)|(\}|\\right\b|\\end\b)|\\.")
_OPENING_BRACKET = re.compile(
    r"\\\\|(?P<sized>\\[bB]igg?l\b)|(?P<plain>\\\{|[(\[⌈⌊⌜⌞〈⎰\u2772⟅⟦⟨⟪⟬⟮⦃-⦗⧘-⧼〈-〛]"
    r"|\\(?:[lL]|ll|ul)(?:[aA]ng|[bB]ra|paren|floor|ceil|[vV]ert|group|moustache|corner|bag)[a-z]*)|\\[(\[]"
)
_REWRITES = (
    (re.compile(r"(?<!\\)%"), r"\\%"),  # Models mean per cent. As a comment, it would hide the rest.
    (re.compile(r"\\\\\[-?[\d.]+ ?[a-z]{2}\]"), r"\\\\"),  # The converter would print the gap's size.
    (re.compile(r"(\\(?:begin|end))\{split\}"), r"\1{aligned}"),
    (re.compile(r"(\\(?:begin|end))\{smallmatrix\}"), r"\1{matrix}"),
    (re.compile(r"\A([^&]*)\\tag(\{[^{}]*\})\s*\Z"), r"\1\\qquad(\\text\2)"),
)
_TAG = re.compile(r"<(/?)([^\s/>]*)([^>]*?)(/?)>")
_ATTRIBUTE = re.compile(r' ([a-z]+)="([^"<>]*)"')
_ELEMENTS = re.compile(
    "m(ath|row|i|n|o|text|space|su[bp]|subsup|frac|sqrt|root|over|under|underover|table|tr|td|padded|phantom"
    "|style|enclose|multiscripts|prescripts)|semantics|annotation|b|i|code"
)
_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|[lr]space|stretchy|symmetric|largeop|movablelimits|form"
    "|m(in|ax)size|accent|accentunder|linethickness|width|height|depth|voffset|notation|encoding|style"
)


def typeset(source: str) -> str:
    """Return the HTML of a formula with its delimiters. One that cannot be typeset is shown as written."""
    if (found := _DELIMITED.fullmatch(source)) and found.lastindex:
        is_displayed = found.lastgroup is not None
        tex = found[found.lastindex]
        if len(tex) <= MAX_FORMULA_CHARS and (mathml := _mathml(tex, is_displayed)):
            kind = 'class="formula displayed" tabindex="0"' if is_displayed else 'class="formula"'
            return f'<span {kind} dir="ltr">{mathml}</span>'
    return f'<code class="tex" dir="ltr">{escape(source)}</code>'


@lru_cache(maxsize=128)  # A formula is written again with each delta of its block.
def _mathml(tex: str, is_displayed: bool) -> str | None:
    if _DEFINITION.search(tex):
        return None
    steps = [bool(opens) - bool(closes) for opens, closes in _NESTING.findall(tex)]
    if tex.count("\\") > _MAX_COMMANDS or max(accumulate(steps), default=0) > _MAX_DEPTH:
        return None
    for pattern, replacement in _REWRITES:
        tex = pattern.sub(replacement, tex)
    if "\\\\" in tex and "\\begin" not in tex and "\\substack" not in tex:
        lines = "aligned" if "&" in tex else "gathered"
        tex = f"\\begin{{{lines}}}{tex}\\end{{{lines}}}"
    try:
        if not _converts_quickly(tex):
            return None
        mathml = _CONVERTER.convert_with_local_state(tex, displaystyle=is_displayed)
    except LatexError:
        return None
    return _TAG.sub(_allowed_tag, mathml)


def _converts_quickly(tex: str) -> bool:
    """Each bracket that is never closed doubles the converter's time, and nothing can interrupt it.

    Only the converter knows which are closed. So it first gets the formula with bars in place of most
    opening brackets, and then with a few more of them each time, for as long as it stays quick.
    """
    brackets = [each for each in _OPENING_BRACKET.finditer(tex) if each.lastgroup]
    deadline = time.thread_time() + _TRIAL_SECONDS
    for bracket in brackets[_SAFE_BRACKETS::_BRACKETS_PER_TRIAL]:
        trial = tex[: bracket.start()] + _OPENING_BRACKET.sub(_as_bar, tex[bracket.start() :])
        _CONVERTER.convert_with_local_state(trial, displaystyle=False)
        if time.thread_time() > deadline:
            return False
    return True


def _as_bar(bracket: re.Match[str]) -> str:
    return {"sized": r"\big", "plain": "|"}.get(bracket.lastgroup or "", bracket[0])


def _allowed_tag(tag: re.Match[str]) -> str:
    """Keep only presentation. That leaves out the ids and links of `\\label` and `\\eqref`.

    `style` becomes `data-style`, which the page applies, because its CSP forbids the attribute.
    """
    closing, name, attributes, empty = tag.groups()
    if not _ELEMENTS.fullmatch(name):
        return ""
    kept = "".join(
        f' {"data-style" if key == "style" else key}="{value}"'
        for key, value in _ATTRIBUTE.findall(attributes)
        if _ATTRIBUTES.fullmatch(key)
    )
    return f"<{closing}{name}{kept}{empty}>"
