"""Lists and searches a workspace, within limits on time, entries and output."""

import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import product

import regex

from hal_engine.plugins.toolkit.files.folder import Folder, Location, Refused
from hal_engine.plugins.toolkit.files.text import lines_of, text_of
from hal_engine.plugins.toolkit.settings import FileSettings

_LINE_CHARS = 500
_MAX_ALTERNATIVES = 100
_MAX_UNROLLED_CHARS = 200_000
_REPEAT = re.compile(r"(?:(?<=([)}]))|)(?:\{(\d+)[\d,]*\}|\+)")
_RECURSION = re.compile(r"(?<!\\)(?:\\\\)*\(\?(?:[R&]|[+-]?\d|P[>&])")


class Search:
    """The search of one tool call. When it reaches a limit, it returns what it has found and says so."""

    def __init__(self, folder: Folder, limits: FileSettings, redact: Callable[[str], str]) -> None:
        self._folder, self._limits, self._redact = folder, limits, redact
        self._deadline = time.monotonic() + limits.search_seconds
        self._notes: list[str] = []

    def list_dir(self, path: str) -> str:
        children = self._bounded(self._folder.children(self._folder.find(path)))
        return self._report(
            (location.name + _label(status) for location, status in children), "The folder is empty."
        )

    def glob(self, pattern: str, path: str) -> str:
        found = self._matching(self._folder.find(path), pattern)
        paths = (location.path + "/" * stat.S_ISDIR(status.st_mode) for location, status in found)
        return self._report(paths, "Nothing matches. To look in every folder, start the pattern with **/.")

    def grep(self, pattern: str, path: str, include: str, ignore_case: bool) -> str:
        return self._report(self._hits(_compile(pattern, ignore_case), path, include), "No line matches.")

    def _hits(self, pattern: regex.Pattern[str], path: str, include: str) -> Iterator[str]:
        def search(line: str) -> regex.Match[str] | None:
            return pattern.search(line, timeout=self._seconds_left(), concurrent=True)

        for name, text in self._texts(self._folder.find(path), include):
            if not any(map(search, lines_of(text))):
                continue  # Redacting takes far longer than searching.
            for number, line in enumerate(lines_of(self._redact(text)), 1):
                if match := search(line):
                    start = max(0, match.start() - _LINE_CHARS // 2) if len(line) > _LINE_CHARS else 0
                    end = start + _LINE_CHARS
                    yield f"{name}:{number}: {'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"

    def _texts(self, top: Location, include: str) -> Iterator[tuple[str, str]]:
        if not stat.S_ISDIR(top.stat().st_mode):
            yield top.path, text_of(self._folder.read(top))
            return
        skipped = 0
        for location, status in self._matching(top, include if "/" in include else f"**/{include}"):
            if stat.S_ISREG(status.st_mode):
                try:
                    yield location.path, text_of(self._folder.read(location))
                except (Refused, OSError):
                    skipped += 1
        if skipped:
            self._notes.append(f"[Files left out as too large, unreadable or not UTF-8 text: {skipped}.]")

    def _matching(self, top: Location, pattern: str) -> Iterator[tuple[Location, os.stat_result]]:
        if pattern.startswith("/") or ".." in pattern.split("/"):
            raise Refused("A pattern cannot start with / or hold '..'. Give the folder to search as path.")
        matches = _glob(pattern)
        for location, status in self._bounded(self._folder.walk(top, skip=".git")):
            if matches(location.path.removeprefix(top.path).lstrip("/").split("/")):
                yield location, status

    def _bounded(
        self, entries: Iterator[tuple[Location, os.stat_result]]
    ) -> Iterator[tuple[Location, os.stat_result]]:
        for seen, entry in enumerate(entries):
            self._seconds_left()
            if seen == self._limits.max_entries:
                self._notes.append(f"[Stopped after {seen} entries. Search a smaller folder.]")
                return
            yield entry

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _report(self, found: Iterator[str], nothing: str) -> str:
        lines, room = [], self._limits.max_output_chars
        try:
            for line in found:
                if (room := room - len(line) - 1) < 0:
                    self._notes.append("[There is more. Search a smaller folder, or use a narrower pattern.]")
                    break
                lines.append(line)
        except TimeoutError:
            seconds = self._limits.search_seconds
            self._notes.append(
                f"[Stopped after {seconds:g} seconds. Use a simpler pattern or a smaller folder.]"
            )
        if self._folder.is_partly_walked:
            self._notes.append("[Some folders were left out as too deep or unreadable.]")
        return "\n".join([*(lines or [nothing]), *self._notes])


def _label(status: os.stat_result) -> str:
    labels = {stat.S_IFDIR: "/", stat.S_IFLNK: " (link)", stat.S_IFREG: f" ({status.st_size} bytes)"}
    return labels.get(stat.S_IFMT(status.st_mode), " (not a regular file)")


def _glob(pattern: str) -> Callable[[list[str]], bool]:
    parts = re.split(r"\{([^{}]*,[^{}]*)\}", pattern)
    choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]
    if math.prod(map(len, choices)) > _MAX_ALTERNATIVES:
        raise Refused(f"A pattern's braces may give {_MAX_ALTERNATIVES} alternatives. Use fewer.")
    patterns = [
        [step for step in "".join(each).split("/") if step not in ("", ".")] for each in product(*choices)
    ]
    return lambda names: any(_matches(steps, names) for steps in patterns)


def _matches(steps: list[str], names: list[str]) -> bool:
    """Whether a path's components match a glob's. Partial matches advance together, so none backtracks."""
    reached = {0}
    for step in steps:
        if step == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], step)}):
            return False
    return len(names) in reached


def _compile(pattern: str, ignore_case: bool) -> regex.Pattern[str]:
    """Compile a pattern, or refuse one that is too costly.

    The search's timeout covers neither compiling, which unrolls repeats, nor the memory that recursion takes.
    """
    if "\n" in pattern:
        raise Refused("Lines are searched one by one. Remove the line break from the pattern.")
    bare = "".join(pattern.split())
    repeats = [(is_of_group, int(least or 1) + 1) for is_of_group, least in _REPEAT.findall(bare)]
    nested = math.prod(count for is_of_group, count in repeats if is_of_group)
    single = max((count for is_of_group, count in repeats if not is_of_group), default=1)
    if len(bare) * nested * single > _MAX_UNROLLED_CHARS or _RECURSION.search(bare):
        raise Refused("The pattern repeats too much, or is recursive. Use a simpler one.")
    try:
        return regex.compile(pattern, regex.IGNORECASE if ignore_case else 0, cache_pattern=False)
    except (regex.error, RecursionError, ValueError, KeyError) as error:
        raise Refused(f"That is not a regular expression: {error}. Put \\ before ( [ and the like.") from None
