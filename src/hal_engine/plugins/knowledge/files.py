"""Finds and reads the host's files. Everything here blocks, so call it in a thread."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import fix_surrogates
from hal_engine.diagnostics import logger
from hal_engine.plugins.conversion.formats import Unreadable
from hal_engine.plugins.conversion.text import decode

MAX_TEXT_BYTES = 1_000_000

_IGNORED = (".", "~$", "__pycache__")  # Word and Excel keep ~$NAME beside an open file.


def files_under(root: Path, key: str, *, warns: bool = True) -> dict[str, Path]:
    """Return each file that is not hidden, by its name relative to `root`.

    A missing root raises a ConfigError that names the setting `key`. A subfolder that cannot be read is left
    out, with a warning if `warns`.
    """
    try:
        if root.is_file():
            return {_name(Path(root.name)): root}
        os.scandir(root).close()
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {root}: {error.strerror}.") from None
    return {_name(path.relative_to(root)): path for path in _walk(root, warns)}


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a regular file of at most `limit` bytes. Raises Unreadable."""
    try:
        if path.stat().st_size > limit:
            raise Unreadable(f"it is larger than {limit:,} bytes")
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise Unreadable("it is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror) from None


def read_text(path: Path) -> str:
    """Read and decode a text file. Raises Unreadable."""
    return decode(read_bytes(path, MAX_TEXT_BYTES))


def warn_skipped(name: object, cause: object) -> None:
    logger.warning("Skipped %s: %s.", name, cause)


def _walk(root: Path, warns: bool) -> Iterator[Path]:
    # A link to a folder above the root would bring in all of the root's neighbours.
    seen = {root.resolve(), *root.resolve().parents}
    on_error = (lambda error: warn_skipped(error.filename, error.strerror)) if warns else None
    for folder, folders, files in os.walk(root, followlinks=True, onerror=on_error):
        visible, folders[:] = [Path(folder, name) for name in folders if not name.startswith(_IGNORED)], []
        for path in sorted(visible, key=lambda path: (path.is_symlink(), path)):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                folders.append(path.name)
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith(_IGNORED))


def _name(relative: Path) -> str:
    return unicodedata.normalize("NFC", fix_surrogates(relative.as_posix()))
