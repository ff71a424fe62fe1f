"""Reads YAML, JSON and TOML into plain data, within limits."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic.alias_generators import to_snake
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from hal_engine.config.explain import join
from hal_engine.core.errors import ConfigError
from hal_engine.diagnostics import logger
from hal_engine.text_encoding import encoding_of

SUFFIXES = (".yaml", ".yml", ".json", ".json5", ".jsonc", ".toml")
MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_EXPANDED_CHARS = 8 * MAX_BYTES

_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels."
_NOT_TEXT = "it is not UTF-8 text. Save it as UTF-8."


@dataclass(frozen=True, slots=True)
class Unquoted:
    """A number or boolean with its spelling, so that `1.10` or `007` stays whole where text is meant."""

    text: str
    value: object


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> object:
    """Read a file in the format that its suffix names.

    A failure raises ConfigError, with the line of a syntax error. The message never quotes the file, which
    holds secrets.
    """
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise ConfigError(f"it is larger than {max_bytes:,} bytes.")
    try:
        data = _as_utf8(data, path)
        match path.suffix.lower():
            case ".yaml" | ".yml":
                return _read_yaml(data)
            case ".json":
                return _read_json(data)
            case ".json5" | ".jsonc":
                return _read_json5(data)
            case ".toml":
                return _read_toml(data)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except UnicodeDecodeError:
        raise ConfigError(_NOT_TEXT) from None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("it holds a number that cannot be read. Quote it if it is text.") from None
    raise ConfigError(f"the name of a config file ends in one of {', '.join(SUFFIXES)}.")


def line_of(path: Path, problem: str) -> int:
    """The line of the key with which an error starts, such as `agents[1].name`, in a YAML or JSON file.

    For a key that the file lacks, this is the line of the nearest key above it.
    """
    try:
        node = next(
            each
            for each in YAML(typ="safe", pure=True).compose_all(_as_utf8(path.read_bytes(), path))
            if each.value
        )
    except (StopIteration, YAMLError):  # The file is empty, or is the rare JSON that is not YAML too.
        return 1
    line, rest = _line(node), f".{problem}"
    while found := [each for each in _steps(node) if re.match(rf"{re.escape(each[0])}[.[: ]", rest)]:
        step, name_node, node = max(found, key=lambda each: len(each[0]))
        line, rest = _line(name_node), rest.removeprefix(step)
    return line


def _steps(node: Node) -> Iterator[tuple[str, Node, Node]]:
    """For each child of a node: how a key goes on to it, the node that names it, and the child itself."""
    if isinstance(node, SequenceNode):
        yield from ((f"[{index}]", item, item) for index, item in enumerate(node.value))
    elif isinstance(node, MappingNode):
        for name, item in node.value:
            yield from ((f".{spelling}", name, item) for spelling in (name.value, to_snake(name.value)))


def _as_utf8(data: bytes, path: Path) -> bytes:
    encoding = (encoding_of(data) or "utf-8").lower()
    text = data.decode(encoding)
    if not encoding.startswith("utf"):
        logger.warning("%s seems to be in %s, and is read so. To be sure, save it as UTF-8.", path, encoding)
    return text.removeprefix("\N{BOM}").encode()


def _read_json(data: bytes) -> object:
    try:
        return _checked(json.loads(data, object_pairs_hook=tuple, parse_float=_unquoted_float), "", 0)
    except json.JSONDecodeError as error:
        hint = _hint(error.doc, error.lineno)
        if re.match(r",\s*[]}]", error.doc[error.doc.rfind(",", 0, error.pos + 1) :]):
            hint = ". Remove the comma before the closing bracket"
        elif error.doc.startswith(("//", "/*", "#"), error.pos):
            hint = ". JSON has no comments. Name the file .json5 to have them"
        place = f"line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{place}: not valid JSON: {error.msg}{hint}.") from None


def _read_json5(data: bytes) -> object:
    import json5  # Only this format pays for loading its parser.

    text = data.decode()
    value, problem, position = json5.parse(text, object_pairs_hook=tuple, parse_float=_unquoted_float)
    if problem:  # The library's own message quotes the file.
        line = text.count("\n", 0, position) + 1
        raise ConfigError(f"line {line}: not valid JSON5{_hint(text, line)}.")
    return _checked(value, "", 0)


def _read_toml(data: bytes) -> object:
    text = data.decode()
    try:
        return _checked(tomllib.loads(text, parse_float=_unquoted_float), "", 0)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        raise ConfigError(f"not valid TOML: {error}{_hint(text, int(line[1])) if line else ''}.") from None


def _hint(text: str, line: int) -> str:
    """Name what pasting from a web page has left near a syntax error, since the author may not see it."""
    near = "\n".join(text.split("\n")[max(line - 2, 0) : line])
    if "\N{NO-BREAK SPACE}" in near:
        return ". Replace the no-break space on this line or the one above with a plain one"
    return ". Remove the Markdown fence" if "```" in near else ""


def _unquoted_float(text: str) -> Unquoted:
    return Unquoted(text, float(text))


def _checked(value: object, key: str, depth: int) -> object:
    """Check JSON or TOML data for its depth and for repeated keys, and return it with plain dicts.

    A JSON object arrives as a tuple of pairs, which is the only form that shows a repeated key.
    """
    if depth > MAX_DEPTH:
        raise ConfigError(_TOO_DEEP)
    if isinstance(value, list):
        return [_checked(item, join(key, index), depth + 1) for index, item in enumerate(value)]
    if not isinstance(value, dict | tuple):
        return value
    mapping = {}
    for name, item in value.items() if isinstance(value, dict) else value:
        if name in mapping:
            raise ConfigError(f"{join(key, name)} is given twice. Keep one.")
        mapping[name] = _checked(item, join(key, name), depth + 1)
    return mapping


def _read_yaml(data: bytes) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = 2 * MAX_DEPTH  # The parser is slow on deep input. `_YamlTree` checks the exact limit.
    try:
        documents = [node for node in yaml.compose_all(data) if _tag(node) != "null"]
    except ReaderError:
        raise ConfigError(_NOT_TEXT) from None
    except MaxDepthExceededError:
        raise ConfigError(_TOO_DEEP) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, data) from None
    except (AssertionError, KeyError, OverflowError, ValueError):  # The library has no error for these.
        raise ConfigError("not valid YAML: a \\U escape or the %YAML version is out of range.") from None
    if len(documents) > 1:
        raise ConfigError(f"line {_line(documents[1])}: a second YAML document. Remove the --- before it.")
    return _YamlTree(yaml).read(documents[0], "", 0) if documents else {}


def _syntax_error(error: MarkedYAMLError, data: bytes) -> ConfigError:
    """Turn the YAML library's error into one that gives the place and a likely remedy."""
    mark = error.problem_mark or error.context_mark
    # A secret that starts with * or ! is read as an alias or a tag, and the library quotes those.
    problem = re.sub(r"(alias|handle) .*", r"\1", error.problem or error.context or "")
    line = b"".join(data.splitlines()[mark.line : mark.line + 1])
    if hint := _hint(data.decode(errors="replace"), mark.line + 1):
        problem += hint
    elif b"\t" in line:
        problem += ". Indent with spaces, not tabs"
    elif b"${" in line:
        problem += '. Inside { } or [ ], write "${NAME}" in quotes'
    elif "mapping values" in problem:
        problem += ". Check the indentation, and quote text that holds a colon"
    elif error.context_mark and error.context_mark.line != mark.line:
        problem += f", in what starts on line {error.context_mark.line + 1}"
    return ConfigError(f"line {mark.line + 1}, column {mark.column + 1}: not valid YAML: {problem}.")


class _YamlTree:
    """Builds data from the library's nodes, which still know their spelling and their line."""

    def __init__(self, yaml: YAML) -> None:
        self._yaml = yaml
        self._values = 0
        self._chars = 0

    def read(self, node: Node, key: str, depth: int) -> object:
        self._values += 1
        self._chars += len(node.value)
        if depth > MAX_DEPTH:
            raise ConfigError(f"line {_line(node)}: {_TOO_DEEP}")
        if self._values > MAX_VALUES or self._chars > MAX_EXPANDED_CHARS:
            raise ConfigError(
                f"with aliases expanded it holds over {MAX_VALUES:,} values "
                f"or {MAX_EXPANDED_CHARS:,} characters."
            )
        match node, _tag(node):
            case MappingNode(), "map":
                return self._mapping(node, key, depth)
            case SequenceNode(), "seq":
                return [self.read(item, join(key, index), depth + 1) for index, item in enumerate(node.value)]
            case ScalarNode(), "null":
                return None
            case ScalarNode(), "int" | "float" | "bool":
                try:
                    return Unquoted(node.value, self._yaml.constructor.construct_object(node))
                except (ValueError, LookupError):
                    return node.value
            case ScalarNode(), "str" | "timestamp" | "value" | "merge":
                return node.value
        raise ConfigError(f"line {_line(node)}: {key} has a YAML tag. Quote text that starts with !.")

    def _mapping(self, node: Node, key: str, depth: int) -> dict[str, object]:
        """Read a mapping, applying its `<<` merge keys and refusing a repeated key."""
        inherited: dict[str, object] = {}
        own: dict[str, object] = {}
        lines: dict[str, int] = {}
        for name_node, item in node.value:
            if not isinstance(name_node, ScalarNode):
                raise ConfigError(
                    f"line {_line(name_node)}: {key} has a key that is not text. Quote the value."
                )
            name, line = name_node.value, _line(name_node)
            if name in lines:
                raise ConfigError(
                    f"{join(key, name)} is given twice, on lines {lines[name]} and {line}. Keep one."
                )
            lines[name] = line
            if _tag(name_node) != "merge":
                own[name] = self.read(item, join(key, name), depth + 1)
                continue
            for source in item.value if isinstance(item, SequenceNode) else [item]:
                merged = self.read(source, key, depth + 1)
                if not isinstance(merged, dict):
                    raise ConfigError(f"line {line}: << takes a mapping, or a list of them.")
                inherited = merged | inherited
        return inherited | own


def _tag(node: Node) -> str:
    return str(node.tag).removeprefix("tag:yaml.org,2002:")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
