"""The settings of `documents`, `rules` and `skills`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from hal_engine.audience import AudienceRule
from hal_engine.config.section import Section

_TopK = Annotated[int, Field(ge=1, le=100)]
_MaxChars = Annotated[int, Field(ge=500, le=100_000)]  # What was retrieved has to fit in a note.

_SWITCHES = ("true", "false")
"""A config file gives these as text, since a path could stand in their place."""
_GIT_ADDRESS = re.compile(r"(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")
_RULE_PATH = re.compile(r"[!-~]+|(\.{0,2}|~)/.*|.*(/|\.md|\.markdown|\.txt)", re.IGNORECASE)


class DocumentSource(Section):
    path: Path
    audience: AudienceRule | None = None


class DocumentsSettings(Section):
    sources: list[Path | DocumentSource] = []
    """A source that was given as a plain path stays a `Path`, which programs that read this list rely on."""
    top_k: _TopK = 5
    max_chars: _MaxChars = 8_000
    show_passages: bool = True
    min_relevance: float = Field(default=0.5, ge=0, le=1)
    chunk_by: Literal["heading", "size"] = "heading"
    chunk_chars: int = Field(default=1_000, ge=100)
    chunk_overlap: NonNegativeInt = 50
    max_file_bytes: PositiveInt = 50_000_000
    timeout_seconds: float = Field(default=120, gt=0, le=86_400)
    collection: str | None = Field(default=None, min_length=1)
    watch_seconds: float = Field(default=1, ge=0, le=86_400)
    max_added_documents: PositiveInt = 10_000
    max_added_bytes: PositiveInt = 100_000_000

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, bool | str) and (word := str(value).lower()) in _SWITCHES:
            return {} if word == "true" else None
        return _as_sources(value)

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        return text.lower() not in _SWITCHES

    @model_validator(mode="after")
    def _chunks_fit(self) -> Self:
        if self.chunk_overlap * 2 > self.chunk_chars:
            raise ValueError("chunk_overlap may be at most half of chunk_chars")
        if self.chunk_chars > self.max_chars:
            raise ValueError("no passage would fit: raise max_chars, or lower chunk_chars")
        return self


class RuleSource(Section):
    text: str | None = Field(default=None, min_length=1)
    path: Path | None = None
    when: Literal["always", "relevant"] = "always"
    audience: AudienceRule | None = None

    @classmethod
    def _expand(cls, value: object) -> object:
        return _as_source(cls, value, "text")

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        return bool(_RULE_PATH.fullmatch(text))

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if (self.text is None) == (self.path is None):
            raise ValueError("give either text or path")
        return self


class RulesSettings(Section):
    sources: list[RuleSource] = []
    project: Path | None = None
    project_files: list[str] = ["AGENTS.md", "CLAUDE.md"]
    top_k: _TopK = 3
    max_chars: _MaxChars = 4_000
    max_always_chars: PositiveInt = 100_000

    @classmethod
    def _expand(cls, value: object) -> object:
        return _as_sources(value)

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        return bool(_RULE_PATH.fullmatch(text))

    @model_validator(mode="after")
    def _has_rules(self) -> Self:
        if not self.sources and self.project is None:
            raise ValueError("give sources, project or both")
        return self


class SkillSource(Section):
    path: Path | None = None
    git: str | None = Field(default=None, repr=False)
    package: str | None = Field(default=None, pattern=r"^\w+(\.\w+)*$")
    ref: str = "HEAD"
    folder: str = ""
    run_code: bool | None = None
    audience: AudienceRule | None = None

    @classmethod
    def _expand(cls, value: object) -> object:
        return _as_source(cls, value, "git")

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        return not _GIT_ADDRESS.fullmatch(text)

    @model_validator(mode="after")
    def _is_one_place(self) -> Self:
        if [self.path, self.git, self.package].count(None) != 2:
            raise ValueError("give either path or git or package")
        if self.path and self.model_fields_set & {"ref", "folder"}:
            raise ValueError("ref and folder go with git, not with path")
        if self.package and "ref" in self.model_fields_set:
            raise ValueError("ref goes with git, not with package")
        if self.git is not None and not (_GIT_ADDRESS.fullmatch(self.git) or Path(self.git).is_absolute()):
            raise ValueError("git must be an address, such as https://HOST/skills.git, or an absolute path")
        if not re.fullmatch(r"\w[^\s:*^~?]*", self.ref):
            raise ValueError("ref must be a branch, a tag or a whole commit id")
        if Path(self.folder).is_absolute() or ".." in Path(self.folder).parts:
            raise ValueError("folder must be inside the repository or the package")
        return self


class SkillsSettings(Section):
    sources: list[SkillSource] = Field(min_length=1)
    max_listed: NonNegativeInt = 20
    top_k: _TopK = 5
    cache: Path = Path("~/.cache/hal-engine/skills")

    @classmethod
    def _expand(cls, value: object) -> object:
        return _as_sources(value)

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        return not _GIT_ADDRESS.fullmatch(text)


def _as_sources(value: object) -> object:
    """Expand one source, or a list of them, into a section that has only `sources`."""
    _refuse_blank(value)
    if isinstance(value, str | Path):
        return {"sources": [value]}
    return {"sources": value} if isinstance(value, list | tuple) else value


def _as_source(section: type[Section], value: object, other_key: str) -> object:
    """Expand a text into the source's `path` if it looks like one, and otherwise into its `other_key`."""
    _refuse_blank(value)
    if isinstance(value, str) and not section._names_a_path(value):
        return {other_key: value}
    return {"path": value} if isinstance(value, str | Path) else value


def _refuse_blank(value: object) -> None:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty")  # As a path, it would mean the whole working directory.
