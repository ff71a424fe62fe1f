"""Hides from the parser what it would misread: formulas, bare addresses, raw HTML and a lone tilde.

Their punctuation is exchanged for Unicode's noncharacters, which exist for such internal use. No line is
added or removed, and `unmask` restores any piece. So nothing here has to know where code is: a formula
inside code is masked like any other, and comes back as it was.
"""

import re
import string
import unicodedata
from typing import NamedTuple

import regex

from hal_engine.core.text import fix_surrogates
from hal_engine.transport.ui.markdown.budget import Budget
from hal_engine.transport.ui.markdown.formulas import find_formula

_STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDF0)))
_OPEN, _CLOSE = "\ufffe", "\uffff"
_LETTER = "\U0001fffe"
"""Stands for nothing. The parser takes it for a letter."""
_BLANK_LINE = "\U0001ffff"
"""Fills a blank line in a formula, after enough indentation to stay inside a list item."""

SPAN = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
"""A masked formula, address or `<br>`."""

_MASK = str.maketrans(string.punctuation, _STAND_INS)
_UNMASK = str.maketrans(_STAND_INS, string.punctuation, _OPEN + _CLOSE + _LETTER)
_RESERVED = re.compile(f"[\0{_STAND_INS}{_OPEN}{_CLOSE}{_LETTER}{_BLANK_LINE}]")
_FILLED_LINE = re.compile(f"^[ \t]*{_BLANK_LINE}|{_BLANK_LINE}", re.MULTILINE)

# The lookahead lets the search pass quickly over the characters that can begin no match.
_CANDIDATE = re.compile(
    r"""(?=[\\$\]<hw@*~])(?:
      (?P<formula> \$+ | \\[(\[] | \\begin\{[a-z]+\*?\} )
    | (?P<kept> \\[!-/:-@\[-`{-~] | \]\(<?[^\s)`]{0,2000}
        | <(?:https?://|mailto:|[\w.+-]{1,64}@)[^\s<>`]{1,2000}> )
    | (?P<line_break> <br[ ]?/?> )
    | (?P<address> (?<![a-z0-9/@.])(?:https?://|www\.) )
    | (?P<email> @[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63}){0,8}\.[a-z]{2,24}(?![a-z0-9:-]) )
    | (?P<hidden> < | ~(?!~) )
    | (?P<emphasis> \*+ | ~+ )
    )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_MAILBOX = re.compile(r"(?<![\w.+/:-])[a-z0-9][\w.+-]*\Z", re.IGNORECASE | re.ASCII)
_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\u3000-\u303f\u30fb\u30fc\uff00-\uffef"
_IS_CJK = regex.compile(f"[{_CJK}]")
# Chinese and Japanese put no space after an address, so their script ends a host name, and any punctuation
# outside ASCII ends a path.
_AFTER_SCHEME = regex.compile(
    rf"""(?:\[[0-9a-fA-F:]+\] | [\w--[{_CJK}]][[\w.@-]--[{_CJK}]]{{0,253}}) (?::[0-9]+)?
    (?:[/?\#] (?: (?P<plain>[\w!\#-'*-/:;=?@^{{}}~]|\\_) | \((?&plain)*+\) | \[(?&plain)*+\] )*+ )?""",
    regex.VERBOSE | regex.V1,
)
_MAX_ADDRESS_CHARS = 8_000


class Masked(NamedTuple):
    text: str
    open_line: int | None
    """The first line on which a formula begins that more text could still close."""


def mask(text: str, budget: Budget, *, is_streaming: bool) -> Masked:
    text = text.replace("\r\n", "\n").replace("\r", " ")
    text = _RESERVED.sub("\ufffd", fix_surrogates(text))
    pieces: list[str] = []
    open_line = None
    copied = searched = 0
    while found := _CANDIDATE.search(text, searched):
        budget.check_time()
        start, end = found.span()
        masked = None
        match found.lastgroup:
            case "formula":
                formula = find_formula(text, start, found[0], is_streaming=is_streaming)
                if formula.may_close and open_line is None:
                    open_line = text.count("\n", 0, start)
                if formula.end:
                    end = formula.end
                    masked = _mask_formula(text, start, end)
            case "line_break":
                masked = _span(found[0])
            case "address":
                if rest := _AFTER_SCHEME.match(text, end, end + _MAX_ADDRESS_CHARS):
                    end += len(rest[0].rstrip("?!.,:;*_~'\\"))
                    masked = _span(text[start:end])
            case "email":
                if mailbox := _MAILBOX.search(text, max(searched, start - 64), start):
                    start = mailbox.start()
                    masked = _span(text[start:end])
            case "hidden":
                masked = found[0].translate(_MASK)
            case "emphasis":
                if found[0] in ("*", "**", "***", "~~") and _is_at_cjk_punctuation(text, start, end):
                    masked = _LETTER + found[0] + _LETTER
        if masked is not None:
            pieces += text[copied:start], masked
            copied = end
        searched = end
    return Masked("".join(pieces) + text[copied:], open_line)


def unmask(text: str) -> str:
    if text.isascii() or not _RESERVED.search(text):
        return text
    return _FILLED_LINE.sub("", text).translate(_UNMASK)


def _span(text: str) -> str:
    return _OPEN + text.translate(_MASK) + _CLOSE


def _mask_formula(text: str, start: int, end: int) -> str:
    """Mask a formula, except for the marks that keep its further lines inside a block quote."""
    first, *further = text[start:end].split("\n")
    before = text[text.rfind("\n", 0, start) + 1 : start] if further else ""
    margin = " \t>" if before.lstrip().startswith(">") else " \t"
    lines = [first.translate(_MASK)]
    for line in further:
        content = line.lstrip(margin)
        if content:
            lines.append(line.removesuffix(content) + content.translate(_MASK))
        else:
            lines.append((line or " " * min(len(before), 16)) + _BLANK_LINE)
    return _OPEN + "\n".join(lines) + _CLOSE


def _is_at_cjk_punctuation(text: str, start: int, end: int) -> bool:
    """Whether a mark of emphasis stands between punctuation and a letter, in a script that has no spaces.

    CommonMark wants a space on the letter's side, and so would leave the marks of `**注意。**这是` as text.
    """
    neighbours = text[start - 1 : start] + text[end : end + 1]
    if neighbours.isascii() or len(neighbours) < 2 or not _IS_CJK.search(neighbours):
        return False
    kinds = {unicodedata.category(character)[0] for character in neighbours}
    return bool(kinds & {"P", "S"} and kinds & {"L", "N"})
