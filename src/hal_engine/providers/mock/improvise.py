"""Makes up the mock model's reply when it has no script."""

import json
import re

from hal_engine.core.attachments import last_results
from hal_engine.core.messages import (
    FOLLOW_UP,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    UserMessage,
)
from hal_engine.core.provider import Request, ToolSpec
from hal_engine.core.state import PENDING
from hal_engine.core.text import JsonObject, one_line
from hal_engine.core.tool import DELEGATE
from hal_engine.providers.mock.sample import sample

_MAX_ECHO_CHARS = 500
_SUMMARY_CHARS = 200
_TITLE_WORDS, _TITLE_CHARS = 6, 60
_TITLE_REQUEST = re.compile(r"<conversation>\n(?:Assistant: .*\n)*User: (.*)")
_ADVICE = (
    "I am the mock model. For a real one, run `hal serve --model openai:MODEL`, "
    "or set `provider` in your code or config file."
)
_SHOWCASE = """## A little Markdown

Answers stream in as **Markdown**, with lists, `code` and tables:

| Provider | Setting | Streams |
|---|---|:-:|
| OpenAI, or a compatible server | `openai:MODEL` | yes |
| Anthropic | `anthropic:MODEL` | yes |

A tool is a plain function:

```python
@tools.tool
async def get_weather(city: str) -> str:
    # The schema comes from the annotations.
    return f"It is sunny in {city}."
```"""
_VAGUE_WORDS = frozenset(
    {"get", "fetch", "look", "lookup", "up", "do", "run", "current", "a", "the", "to", "by"}
)
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NUMBER = re.compile(r"(?<![\w-])-?\d{1,15}(?:\.\d+)?")
_QUOTED_OR_ID = re.compile(r'"([^"]+)"|\b([^\W\d_]+-?\d[\w-]*)')


def improvise(request: Request) -> list[Part]:
    if request.output_schema is not None:
        return [Text(json.dumps(sample(request.output_schema)))]
    last = last_results(request.messages) or request.messages[-1]
    if isinstance(last, UserMessage) and (titled := _TITLE_REQUEST.match(last.content)):
        return [Text(" ".join(titled[1].split()[:_TITLE_WORDS])[:_TITLE_CHARS])]
    if isinstance(last, ToolMessage):
        return [Text("\n\n".join(map(_report, last.outputs)))]
    message = one_line(last.content if isinstance(last, UserMessage) else last.text, _MAX_ECHO_CHARS)
    if isinstance(last, UserMessage) and last.id == FOLLOW_UP:
        # A notice that a call was denied names its tool, which must not be called again.
        return [Text(f"I was told: {message}")]
    if message.startswith("Summarise: "):
        return [Text(one_line(re.sub(r"^\S+|</?\w+>", "", message), _SUMMARY_CHARS))]
    if not request.must_answer and (calls := _delegations(request.tools, message)):
        return [Thinking("Another agent should do this."), *calls]
    if not request.must_answer and (tool := _named_tool(request.tools, message)):
        return [Thinking(f"The tool {tool.name} fits this."), ToolCall(tool.name, _arguments(tool, message))]
    if "markdown" in message.lower():
        return [Thinking("A table and some code will show it."), Text(_SHOWCASE)]
    return [Thinking("No tool fits this, so I will repeat it."), Text(f"You said: {message}\n\n{_ADVICE}")]


def _report(output: ToolOutput) -> str:
    if output.content == PENDING:
        return f"I have asked a member of staff to approve `{output.name}`, and will tell you the outcome."
    verb = "failed" if output.is_error else "says"
    return f"`{output.name}` {verb}: {one_line(output.content, _MAX_ECHO_CHARS)}"


def _delegations(tools: tuple[ToolSpec, ...], message: str) -> list[ToolCall]:
    """Make a call for each "ask AGENT to TASK" that begins the message or follows "and"."""
    schema = next((tool.input_schema for tool in tools if tool.name == DELEGATE), {})
    agents = schema.get("properties", {}).get("agent", {}).get("enum", ())
    names = "|".join(re.escape(str(name)) for name in agents)
    _, *found = re.split(rf"(?:^|,? and )[Aa]sk (?:the )?({names}) to ", message) if names else [message]
    pairs = zip(found[::2], found[1::2], strict=True)
    return [ToolCall(DELEGATE, {"agent": agent, "task": task}) for agent, task in pairs]


def _named_tool(tools: tuple[ToolSpec, ...], message: str) -> ToolSpec | None:
    """The tool whose name shares the most words with the message, if any shares one."""
    words = set(re.findall(r"[a-z]+", message.lower())) - _VAGUE_WORDS

    def shared_words(tool: ToolSpec) -> int:
        return len(words.intersection(map(str.lower, _NAME_WORD.findall(tool.name))))

    return max(filter(shared_words, tools), key=shared_words, default=None)


def _arguments(tool: ToolSpec, message: str) -> JsonObject:
    """A sample of the required arguments, with values from the message where it has some."""
    arguments = sample(tool.input_schema)
    if not isinstance(arguments, dict):
        return {}
    numbers = _NUMBER.findall(message)
    texts = [quoted or id for quoted, id in _QUOTED_OR_ID.findall(message)] + _proper_names(message)
    last_word = message.rpartition(" ")[2].strip(".,!?")
    for name, schema in tool.input_schema.get("properties", {}).items():
        if name not in arguments or not isinstance(schema, dict):
            continue
        if "enum" in schema:
            mentioned = (option for option in schema["enum"] if str(option).lower() in message.lower())
            arguments[name] = next(mentioned, arguments[name])
        elif schema.get("type") == "string":
            arguments[name] = texts.pop(0) if texts else last_word
        elif schema.get("type") in ("integer", "number") and numbers:
            number = float(numbers.pop(0))
            arguments[name] = int(number) if schema["type"] == "integer" else number
    return arguments


def _proper_names(message: str) -> list[str]:
    """Runs of capitalised words that do not start a sentence."""
    words = re.findall(r"[\w'-]+|[^\w\s]", message)
    kept = [
        word if word.istitle() and len(word) > 1 and before not in ".!?" else "\n"
        for before, word in zip([".", *words], words, strict=False)
    ]
    return [name.strip() for name in " ".join(kept).split("\n") if name.strip()]
