"""The README and the pages under docs/ say nothing that does not work."""

import ast
import asyncio
import inspect
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from hal_engine.settings import load_config

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("example/**/README.md")])


@cache
def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    """Each block's title, if it has one, and its text, padded so that errors give the page's line numbers."""
    for token in parse(page):
        if token.type == "fence" and token.info.split()[:1] == [language]:
            title = re.search(r'title="([^"]*)"', token.info)
            yield title and title[1], "\n" * (token.map[0] + 1) + token.content


def configs(page):
    return [text for title, text in blocks(page, "yaml") if title == "hal.yaml"]


def links(page):
    for token in parse(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield urlsplit(child.attrGet("href") or child.attrGet("src") or "")


def anchors(page):
    tokens = parse(page)
    headings = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def each_page(where=lambda page: True):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if where(page)], ids=lambda page: page.name
    )


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    """What a page writes, and imports from there, is gone before the next page runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def save_modules(page):
    """A block that is titled with a file name, such as shop.py, can be imported by the rest of its page."""
    for title, text in blocks(page, "python"):
        if title and re.fullmatch(r"\w+\.py", title):
            Path(title).write_text(text, encoding="utf-8")


@each_page(lambda page: any(blocks(page, "python")))
def test_the_python_on_a_page_runs(page, monkeypatch):
    save_modules(page)
    monkeypatch.syspath_prepend(Path.cwd())
    # Dataclasses and pydantic look a class's module up by name.
    module = ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # The loop runs only while a block awaits, so any other block may call asyncio.run().
    with asyncio.Runner() as runner:
        for title, text in blocks(page, "python"):
            code = compile(text, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if title is None and inspect.iscoroutine(result := eval(code, vars(module))):
                runner.run(result)


@each_page(configs)
def test_the_config_files_on_a_page_load(page, monkeypatch):
    save_modules(page)
    for text in configs(page):
        for name in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(name, "http://127.0.0.1:1" if name.endswith("URL") else name.lower() * 32)
        Path("hal.yaml").write_text(text, encoding="utf-8")
        assert load_config("hal.yaml").model_fields_set


@each_page()
def test_the_relative_links_on_a_page_resolve(page):
    broken = []
    for link in links(page):
        if link.scheme or link.netloc:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        names_a_heading = link.fragment and target.suffix == ".md"
        if not target.exists() or (names_a_heading and unquote(link.fragment) not in anchors(target)):
            broken.append(link.geturl())
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / link.path).resolve() for link in links(index)}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}
