"""Joins the browser client's source files into the one module that is served as `hal-client.js`.

A site may keep a copy of that module, so it must import nothing. The source files allow a plain join: each
import is one line, no two files declare the same name, and no file uses another's names while it loads.
"""

import re
from functools import cache
from pathlib import Path

_MAIN = Path(__file__).with_name("static") / "hal-client.js"
_LINK_TO_ANOTHER_FILE = re.compile(r'^(?:import|export|/\*\* @import) .* from "\.[^"]+"(?:;| \*/)\n', re.M)
_EXPORT_KEYWORD = re.compile(r"^export (?:\{\};)?", re.M)


@cache
def joined_source() -> str:
    """Return the client as one ES module. It exports only what the main file exports."""
    parts = [_unlinked(path) for path in sorted(_MAIN.with_name("client").glob("*.js"))]
    return "\n".join([_unlinked(_MAIN), *(_EXPORT_KEYWORD.sub("", part) for part in parts)])


def _unlinked(path: Path) -> str:
    return _LINK_TO_ANOTHER_FILE.sub("", path.read_text(encoding="utf-8"))
