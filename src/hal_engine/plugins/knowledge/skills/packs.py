"""Reads skill packs: folders that hold a SKILL.md. It blocks, so call it in a thread."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from hal_engine.audience import AudienceRule
from hal_engine.config.imports import import_file
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import fix_surrogates, one_line
from hal_engine.diagnostics import logger
from hal_engine.plugins.conversion.formats import Unreadable
from hal_engine.plugins.conversion.text import FRONT_MATTER
from hal_engine.plugins.knowledge.files import files_under, read_text, warn_skipped
from hal_engine.plugins.knowledge.settings import SkillSource
from hal_engine.plugins.knowledge.skills.checkout import check_out, without_credentials
from hal_engine.tools.registry import Tool, ToolRegistry

MAX_DESCRIPTION_CHARS = 1_024

_NAME = re.compile(r"\w[\w .-]{0,63}")


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    instructions: str
    folder: Path
    files: Mapping[str, Path]
    """The files that the model may read, by their names relative to the folder."""
    tools: Sequence[Tool]
    audience: AudienceRule | None

    def read(self, name: str) -> str:
        """Return the text of one of the skill's files. Raises Unreadable."""
        path = self.files.get(name.replace("\\", "/").removeprefix("./"))
        if path is None or not _is_inside(path, self.folder):
            raise Unreadable("the skill has no such file")
        return read_text(path)


def read_skills(sources: Sequence[SkillSource], cache: Path) -> dict[str, Skill]:
    """Return the sources' skills by name.

    A pack that cannot be read is skipped with a warning. A source without a usable pack raises ConfigError.
    """
    skills: dict[str, Skill] = {}
    for source in sources:
        root = _root_of(source, cache)
        if not (found := list(_packs(root, source))):
            place = source.path or source.package or without_credentials(source.git or "")
            raise ConfigError(f"skills.sources: {place} holds no SKILL.md that can be read.")
        for skill in found:
            if (other := skills.setdefault(skill.name, skill)).folder != skill.folder:
                raise ConfigError(f"skills: {other.folder} and {skill.folder} are both named {skill.name}.")
    return skills


def _root_of(source: SkillSource, cache: Path) -> Path:
    if source.git:
        return check_out(source.git, source.ref, cache) / source.folder
    if source.path:
        return source.path
    try:
        spec = find_spec(source.package or "")  # This finds the package without running it.
    except ModuleNotFoundError:
        spec = None
    if not (spec and spec.submodule_search_locations):
        raise ConfigError(f"skills.sources: no package {source.package} is installed. Give its import name.")
    return Path(next(iter(spec.submodule_search_locations)), source.folder)


def _packs(root: Path, source: SkillSource) -> Iterator[Skill]:
    for path in files_under(root, "skills.sources").values():
        if path.name.lower() == "skill.md":
            try:
                yield _pack(path, source)
            except Unreadable as cause:
                warn_skipped(path, cause)


def _pack(path: Path, source: SkillSource) -> Skill:
    folder, text = path.parent.resolve(), read_text(path)
    if not (front := FRONT_MATTER.match(text)):
        raise Unreadable("it must start with a name and a description between two lines of ---")
    name, description = _field(front[1], "name") or folder.name, _field(front[1], "description")
    if not description:
        raise Unreadable("its front matter needs a description")
    if not _NAME.fullmatch(name):
        raise Unreadable("its name must be up to 64 letters, digits, spaces, dots, _ and -")
    files = {
        relative: file
        for relative, file in files_under(folder, "skills.sources").items()
        if relative != path.name and _is_inside(file, folder)
    }
    tools = _tools(files.pop("tools.py"), name, source) if "tools.py" in files else []
    description = one_line(fix_surrogates(description), MAX_DESCRIPTION_CHARS)
    return Skill(name, description, text[front.end() :].strip(), folder, files, tools, source.audience)


def _field(front_matter: str, key: str) -> str:
    """Read one field by itself, so that a mistake in another does not matter.

    People write front matter by hand, and seldom quote a colon or a #. So a description is read as YAML only
    if it is quoted or a block. Otherwise it is taken as it stands.
    """
    with suppress(YAMLError, RecursionError):
        whole = YAML(typ="base").load(front_matter)  # Every value stays text, so a skill can be named 404.
        if isinstance(whole, dict) and isinstance(value := whole.get(key), str) and "#" not in front_matter:
            return value.strip()
    pattern = rf"^[\"']?{key}[\"']?[ \t]*:(.*(?:\n(?:[ \t].*)?$)*)"
    if not (found := re.search(pattern, front_matter, re.MULTILINE | re.IGNORECASE)):
        return ""
    written = found[1].strip()
    if key == "name" or written.startswith(('"', "'", "|", ">")):
        with suppress(YAMLError, RecursionError):
            if isinstance(value := YAML(typ="base").load(f"{key}: {written}")[key], str):
                return value.strip()
    return written


def _tools(path: Path, skill: str, source: SkillSource) -> list[Tool]:
    if source.run_code is None and source.git:
        logger.warning("Skill %s comes without its tools. If you trust its code, set run_code: true.", skill)
        return []
    if source.run_code is False:
        return []
    registries = {each for each in vars(import_file(path)).values() if isinstance(each, ToolRegistry)}
    if len(registries) != 1:
        raise ConfigError(f"skills: {path} must make one ToolRegistry. To ignore it, set run_code: false.")
    return list(registries.pop())


def _is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder)
