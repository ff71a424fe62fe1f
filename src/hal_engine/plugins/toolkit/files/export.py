"""Reads a whole workspace, for its user's export."""

import os
import stat
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from hal_engine.core.attachments import text_or_base64
from hal_engine.core.text import JsonObject, fix_surrogates
from hal_engine.plugins.toolkit.files.folder import Folder, Location, Refused
from hal_engine.plugins.toolkit.settings import FileSettings

MAX_EXPORTED_FILE_BYTES = 250_000_000


def export_files(path: Path, limits: FileSettings) -> Iterator[JsonObject]:
    """Yield each file and link, one at a time. What cannot be read is listed with the reason."""
    # A command can make files that are larger than the file tools take.
    limits = limits.model_copy(update={"max_file_bytes": MAX_EXPORTED_FILE_BYTES})
    with closing(Folder(path, limits)) as folder:
        for number, (location, status) in enumerate(folder.walk(folder.find("."))):
            if number == limits.max_entries:
                yield {"path": ".", "leftOut": f"There are more than {number} files and folders."}
                return
            if not stat.S_ISDIR(status.st_mode):
                yield {"path": fix_surrogates(location.path)} | _content(folder, location, status)
        if folder.is_partly_walked:
            yield {"path": ".", "leftOut": "Some folders are too deep, or cannot be read."}


def _content(folder: Folder, location: Location, status: os.stat_result) -> JsonObject:
    try:
        if stat.S_ISLNK(status.st_mode):
            return {"link": fix_surrogates(os.readlink(location.name, dir_fd=location.folder))}
        return text_or_base64(folder.read(location))
    except Refused:
        return {"leftOut": f"It is not a regular file, or has more than {MAX_EXPORTED_FILE_BYTES} bytes."}
    except OSError as error:
        return {"leftOut": f"{error.strerror}."}
