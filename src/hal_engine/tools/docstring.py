"""Divides a tool's docstring between the descriptions of its parameters and that of the tool."""

import re
from collections.abc import Collection

import docstring_parser
from docstring_parser import DocstringStyle

_TITLE = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params)"
_INDENTED = r"(?:\n*[ \t]+.*\n)"
_FIELD = r"(?:param|parameter|arg|argument|key|keyword|type)"

_PARAMETER_SECTIONS = (
    (DocstringStyle.GOOGLE, "Args:\n", rf"^{_TITLE}:[ \t]*\n({_INDENTED}+)"),
    (
        DocstringStyle.NUMPYDOC,
        "Parameters\n----------\n",
        rf"^{_TITLE}\n-+\n((?:\n*(?:\w+ : .*\n{_INDENTED}*|\w+\n{_INDENTED}+))+)",
    ),
    (DocstringStyle.REST, "", rf"^((?::{_FIELD} .*\n{_INDENTED}*)+)"),
    (DocstringStyle.EPYDOC, "", rf"^((?:@{_FIELD} .*\n{_INDENTED}*)+)"),
)
"""For each style: the title under which the parser knows the section, and the pattern that finds it."""


def read_docstring(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The tool's description, and the description of each parameter.

    The parser would drop every other section, and any text after one. So it gets only the sections about
    parameters, and whatever it cannot give to a parameter stays in the tool's description as it was written.
    """
    text = docstring + "\n"
    described: dict[str, str] = {}
    for style, title, pattern in _PARAMETER_SECTIONS:
        for section in re.finditer(pattern, text, re.MULTILINE | re.IGNORECASE):
            try:
                found = docstring_parser.parse(f"Summary.\n\n{title}{section[1]}", style).params
            except docstring_parser.ParseError:
                continue
            described |= {each.arg_name: each.description for each in found if each.description}
            if found and all(each.arg_name in parameters for each in found):
                text = text.replace(section[0], "")
    return re.sub(r"\n{3,}", "\n\n", text).strip(), described
