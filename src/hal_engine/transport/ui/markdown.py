"""Turns a model's Markdown into HTML that runs nothing and loads nothing, a piece at a time."""

import re
import time
from collections.abc import Callable, Sequence
from html import escape
from io import StringIO

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from hal_engine.core.entries import Wire
from hal_engine.core.errors import HalError
from hal_engine.core.text import fix_surrogates
from hal_engine.transport.ui.highlight import highlight

_OPEN_CODE_LINES = 20
"""An unclosed code block is handed over as finished in parts of at least this many lines."""
_MAX_TOKENS = 150_000
"""Tokens are limited because a few characters can describe a table of thousands of empty cells."""
_MAX_SECONDS = 5
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer"'


class Source(Wire, frozen=True):
    """Markdown to render. `streaming` means that more text will follow."""

    text: str
    streaming: bool = False


class Rendered(Wire, frozen=True):
    """The HTML of a source, split so that the page never has to send the finished blocks again."""

    finished: str
    """The HTML of the blocks that no further text can change."""
    consumed: int
    """The length of those blocks in the source, in UTF-16 units, as JavaScript counts."""
    tail: str
    """The HTML of the rest."""
    reopen: str
    """The opening line of a code block that `finished` ends inside. The page sends it before the rest."""


def render_all(sources: Sequence[Source]) -> list[Rendered]:
    """Render each source. This is slow, so call it in a thread. Raises HalError for too much work."""
    renderer = _Renderer(deadline=time.monotonic() + _MAX_SECONDS)
    return [*map(renderer.render, sources)]


class _Renderer:
    """A Markdown parser that is set up for untrusted text, and that gives up at a deadline."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._parser = parser = MarkdownIt("gfm-like", {"html": False, "breaks": True})
        parser.disable("reference")  # A definition further on would change blocks that are finished.
        parser.block.ruler.before("table", "limits", self._check_limits)
        parser.inline.ruler.before("text", "limits", self._check_limits)
        parser.validateLink = lambda url: bool(_SAFE_LINK.match(url))  # type: ignore[method-assign]
        assert parser.linkify
        parser.linkify.set({"fuzzy_link": False})  # Otherwise `main.py` would become a link to a .py domain.
        rules: dict[str, Callable[..., str]] = {
            "link_open": _link,
            "image": _image,
            "fence": _code,
            "code_block": _code,
            "th_open": _cell,
            "td_open": _cell,
            "table_open": lambda *_: '<div class="table" tabindex="0"><table>',
            "table_close": lambda *_: "</table></div>\n",
        }
        for kind, rule in rules.items():
            parser.add_render_rule(kind, rule)

    def render(self, source: Source) -> Rendered:
        finished, reopen = self._finished(source.text) if source.streaming else (source.text, "")
        rest = source.text[len(finished) :]
        consumed = len(finished.encode("utf-16-le", "surrogatepass")) // 2
        return Rendered(self._html(finished), consumed, self._html(reopen + rest), fix_surrogates(reopen))

    def _finished(self, text: str) -> tuple[str, str]:
        """Return the start of the text that more text cannot change, and the line for `Rendered.reopen`.

        Only whole lines are judged, since `2` may yet become `2. item`.
        """
        lines = StringIO(text[: text.rfind("\n") + 1], newline="").readlines()
        blocks = [token for token in self._parser.parse("".join(lines)) if token.level == 0 and token.map]
        if not blocks or not (last := blocks[-1]).map:
            return "", ""
        start, end = last.map
        is_open_code = last.type == "fence" and last.content.count("\n") == end - start - 1
        if is_open_code and end - start > _OPEN_CODE_LINES:
            return "".join(lines), lines[start].rstrip("\r\n") + "\n"
        return "".join(lines[:start]), ""

    def _html(self, text: str) -> str:
        return str(self._parser.render(fix_surrogates(text), {"deadline": self._deadline}))

    def _check_limits(self, state: StateBlock | StateInline, *_: object) -> bool:
        """A parser rule that matches nothing, and raises HalError once the text is too much work."""
        if len(state.tokens) > _MAX_TOKENS or time.monotonic() > self._deadline:
            raise HalError("TOO_LARGE", "This Markdown is too much work to render.")
        return False


def _link(renderer: RendererHTML, tokens: Sequence[Token], index: int, *_: object) -> str:
    return f"<a{renderer.renderAttrs(tokens[index])} {_LINK_ATTRIBUTES}>"


def _image(renderer: RendererHTML, tokens: Sequence[Token], index: int, *_: object) -> str:
    """Render an image as a link, because loading it would send out whatever the model put in its URL."""
    address = escape(str(tokens[index].attrs["src"]))
    return f'<a href="{address}" {_LINK_ATTRIBUTES}>Image: {escape(tokens[index].content) or address}</a>'


def _cell(renderer: RendererHTML, tokens: Sequence[Token], index: int, *_: object) -> str:
    """Align a table cell with a class, because the page's CSP forbids the `style` attribute."""
    side = str(tokens[index].attrs.get("style", "")).removeprefix("text-align:")
    return f'<{tokens[index].tag} class="{side}">' if side else f"<{tokens[index].tag}>"


def _code(
    renderer: RendererHTML, tokens: Sequence[Token], index: int, options: object, env: dict[str, float]
) -> str:
    language = next(iter(tokens[index].info.split()), "")[:30]
    code = highlight(tokens[index].content, language, env["deadline"])
    return f'<pre data-language="{escape(language)}"><code>{code}</code></pre>\n'
