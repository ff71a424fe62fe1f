"""Makes text from a model, a tool or a server safe to print, by escaping what a terminal would obey."""

import io
import re

from rich.console import Console
from rich.text import Text

# This matches C0 controls except tab and newline, DEL, C1 controls, bidirectional marks and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Escape each control character. Each is handled alone, so splitting a sequence cannot hide it."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def literal(text: str, style: str = "") -> Text:
    """Styled text in which Rich interprets neither markup nor emoji codes."""
    return Text(visible(text), style)


class SideOutput(io.StringIO):
    """A stream that shows what is written to it a line at a time, above whatever is being redrawn."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console, self._unfinished = console, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._console.print(literal(line, "dim"))
        return len(text)

    def isatty(self) -> bool:
        return self._console.is_terminal

    def fileno(self) -> int:
        """The console's descriptor, for code that hands its standard error to a child process."""
        return self._console.file.fileno()
