import io
import logging
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from playwright.async_api import expect
from pypdfium2 import PdfDocument

from hal_engine import ConfigError, MockProvider, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.factory import build_engine
from hal_engine.plugins.retrieval.chunking import chunk
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.settings import load_config

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


def repeat_the_passages(request):
    return [request.system[request.stable_chars :].strip() or "Nothing."]


async def answers(engine, *questions):
    """For each question in one chat: what the model was given, and the sources that the client was."""
    found = []
    async with engine:
        chat = await engine.create_session(User("ada"))
        for question in questions:
            result = await chat.run_turn(question)
            asked = result.entries[min(result.entries)]
            sources = asked.notes.get("sources", {"sources": []})["sources"]
            found.append((result.text, [(each["source"], each["heading"]) for each in sources]))
    return found


async def ask(documents, *questions):
    engine = create_hal_engine(provider=MockProvider(repeat_the_passages), documents=documents)
    return await answers(engine, *questions)


async def test_an_answer_comes_from_a_document_of_each_format(folder):
    facts = {
        "What are the opening hours?": ("9:00 to 18:00", "opening-hours.md", "Heron Cycles > Opening hours"),
        "Can helmets be returned?": ("45 days", "returns.txt", ""),
        "What does a tandem cost?": ("€32", "rentals.html", "Rentals > Tandems"),
        "How long is the frame warranty?": ("seven years", "warranty.pdf", "Page 1"),
        "How do I store a battery?": ("60 percent", "battery-care.docx", "Battery care > Winter storage"),
        "How long is the lighthouse loop?": ("27 kilometres", "rides.epub", "Lighthouse loop"),
    }
    found = await ask(SAMPLES / "documents", *facts)
    for (text, sources), (fact, *place) in zip(found, facts.values(), strict=True):
        assert fact in text
        assert sources[0] == tuple(place)
        assert str(SAMPLES) not in text


async def test_only_a_format_that_needs_a_parser_needs_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "markitdown", None)
    (folder / "returns.md").write_text("We take returns for 30 days.")
    [(text, _)] = await ask(folder, "Do you take returns?")
    assert "30 days" in text

    shutil.copy(SAMPLES / "documents/warranty.pdf", folder)
    with pytest.raises(ConfigError, match=r"warranty\.pdf needs .*hal-engine\[documents\]"):
        await ask(folder)


async def test_short_follow_ups_keep_their_passages_and_a_new_subject_gets_its_own(folder):
    found = await ask(SAMPLES / "documents", "Tell me of tandems", "How much?", "Really?", "Warranty?")
    assert ["€32" in text for text, _ in found[:3]] == [True] * 3
    assert found[3][1][0] == ("warranty.pdf", "Page 1")


async def test_only_changed_files_are_indexed_again_and_deleted_ones_are_dropped(folder, monkeypatch):
    put, indexed = Retriever.put, []

    def watched(self, collection, source, *rest):
        indexed.append(source)
        return put(self, collection, source, *rest)

    async def restart(**settings):
        indexed.clear()
        [(text, _)] = await ask({"sources": [folder], **settings}, "otter")
        return sorted(indexed), sorted(re.findall(r"otter (\w+)", text))

    monkeypatch.setattr(Retriever, "put", watched)
    for name in ("one", "two", "six", "ten"):
        (folder / f"{name}.md").write_text(f"otter {name}")
    assert await restart() == (["one.md", "six.md", "ten.md", "two.md"], ["one", "six", "ten", "two"])
    before = (folder / "one.md").stat()
    (folder / "one.md").write_text("otter new")
    os.utime(folder / "one.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "two.md").unlink()
    (folder / "six.md").write_text("")
    assert await restart() == (["one.md"], ["new", "ten"])

    (folder.parent / "other.md").write_text("otter other")
    assert (await ask("other.md", "otter"))[0][1] == [("other.md", "")]
    assert await restart() == ([], ["new", "ten"])
    assert await restart(chunk_chars=200) == (["one.md", "ten.md"], ["new", "ten"])


async def test_bad_files_are_named_and_skipped_and_the_rest_are_served(folder, caplog):
    for name in ("good.md", ".hidden.md", "~$lock.docx", "../neighbour.md"):
        (folder / name).write_text("otter")
    bad = {
        "torn.pdf": ((SAMPLES / "documents/warranty.pdf").read_bytes()[:300], "damaged"),
        "renamed.docx": (b"otter", "not DOCX"),
        "blank.html": (b"<script>otter()</script>", "no text"),
        "empty.epub": (b"", "no text"),
        "binary.txt": (b"otter\0\1", "not text"),
        "huge.md": (b"otter " * 4000, "larger than 20,000 bytes"),
    }
    for name, (data, _) in bad.items():
        (folder / name).write_bytes(data)
    for name, padded in (("battery-care.docx", "document.xml"), ("rides.epub", "loop.xhtml")):
        with (
            zipfile.ZipFile(SAMPLES / "documents" / name) as clean,
            zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as swollen,
        ):
            for member in clean.namelist():
                swollen.writestr(member, clean.read(member) + b" " * 500_000 * member.endswith(padded))
        bad[name] = (None, "unpacks to too much")
    for link, target in {"loop": ".", "up": "..", "self.md": "self.md", "gone.md": "nowhere"}.items():
        (folder / link).symlink_to(target)
    os.mkfifo(folder / "pipe.txt")
    bad |= {"self.md": (None, "symbolic"), "gone.md": (None, "No such"), "pipe.txt": (None, "regular")}

    [(_, sources)] = await ask({"sources": [folder], "max_file_bytes": 20_000}, "otter")

    assert sources == [("good.md", "")]
    causes = dict(re.findall(r"Skipped \S*/(\S+): (.*)", caplog.text))
    assert causes.keys() == bad.keys()
    assert [name for name, (_, cause) in bad.items() if cause not in causes[name]] == []


async def test_files_as_windows_saves_them_read_the_same_as_clean_ones(folder):
    words = "It\u2019s €4 for crêpes \u2013 “naïve” otter."
    forms = {"MD": f"# Café\r\n\r\n{words}\r\n", "HTM": f"<h1>Café</h1>\r\n<p>{words}</p>"}
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for suffix, text in forms.items():
            (folder / f"{encoding}.{suffix}").write_bytes(text.encode(encoding))
    (folder / "word.html").write_bytes(f'<meta charset="iso-8859-1">{forms["HTM"]}'.encode("cp1252"))
    shutil.copy(SAMPLES / "documents/warranty.pdf", folder / "WARRANTY.PDF")
    (text, sources), (warranty, _) = await ask({"sources": [folder], "top_k": 20}, "otter", "frame")
    assert [heading for _, heading in sources] == ["Café"] * 9
    assert text.count(f">\n{words}\n<") == 9
    assert "seven years" in warranty


async def test_paths_in_a_config_are_beside_it_and_files_of_one_name_stay_apart(folder):
    for name in ("Données/docs", "b/docs"):
        (folder / name).mkdir(parents=True)
        (folder / name / "faq.md").write_text(f"otter {name}")
    for written, names in {
        "Données": ["docs/faq.md"],
        "[Données/docs, b/docs, b]": ["docs/faq.md", "docs/faq.md (2)"],
    }.items():
        (folder / "hal.yaml").write_text(f"documents: {written}\r\n", encoding="utf-16")
        [(_, sources)] = await answers(build_engine(load_config(folder / "hal.yaml")), "otter")
        assert sorted(name for name, _ in sources) == names
    (folder / "hal.yaml").write_text('documents: [b, "${NO_SUCH_FOLDER:-}"]')
    with pytest.raises(ConfigError, match="it is empty"):
        load_config(folder / "hal.yaml")


async def test_the_passages_are_bounded_and_only_those_sent_are_sources(folder):
    for number in range(6):
        (folder / f"{number}.txt").write_text(f"otter{' fur' * 20}")
    [(text, sources)] = await ask({"sources": [folder], "max_chars": 500, "chunk_chars": 100}, "otter")
    assert len(text) <= 500
    assert 0 < len(sources) == text.count("<passage") < 5


def test_chunking_follows_headings_and_loses_no_words():
    text = "---\ntitle: T\n---\nIntro\n# A *b*\n## C\n```\n# code\n```\n## Alone\n\nD\n=\n" + "word " * 50
    passages = chunk("a.md", text, by_heading=True, size=100)
    assert [(each.heading, each.text) for each in passages[:4]] == [
        ("", "title: T"),
        ("", "Intro"),
        ("A b > C", "```\n# code\n```"),
        ("A b > Alone", "Alone"),
    ]
    assert [(each.heading, each.text.count("word")) for each in passages[4:]] == [("D", 20)] * 2 + [("D", 10)]
    unbroken = "字" * 60_000
    assert "".join(each.text for each in chunk("a", unbroken, by_heading=False, size=1000)) == unbroken


async def test_progress_is_a_bar_on_a_terminal_and_a_log_line_elsewhere(folder, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hal_engine")
    monkeypatch.setenv("TERM", "xterm")
    (folder / "a.md").write_text("otter")
    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda answer=is_terminal: answer
        await ask(folder)
        assert ("1/1" in screen.getvalue()) == bool(screen.getvalue()) == is_terminal
    assert "1 indexed, 0 unchanged" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"documents": "missing"}, "documents.sources: cannot read missing: No such file"),
        ({"documents": ""}, "documents: it is empty"),
        ({"documents": {"sources": ["docs"], "chunk_overlap": 900}}, "at most half"),
        ({"documents": "docs", "prompt": {"system": "Hi"}}, "prompt.system"),
    ],
)
async def test_a_bad_setting_fails_at_start_up(folder, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        await answers(create_hal_engine(**settings))


async def test_only_a_chats_owner_reads_the_passages_behind_its_sources_each_with_its_page(folder, serve):
    with PdfDocument.new() as pdf, PdfDocument(SAMPLES / "documents/warranty.pdf") as warranty:
        pdf.new_page(595, 842)
        pdf.import_pages(warranty, [0])
        pdf.save(folder / "terms.pdf")
    server = await serve(["Hello.", "Seven years."], documents=folder)
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("Zzz")
    await chat.run_turn("How long is the frame warranty?")
    for chat_id in chat.id, (await chat.fork(4)).id:
        [found] = (await server.http().get(f"/chats/{chat_id}/passages/2")).json()["passages"]
        assert (found["source"], found["heading"], "seven years" in found["text"]) == (
            "terms.pdf",
            "Page 2",
            True,
        )
    for user, index in ("bo", 2), ("ada", 0), ("ada", "x"):
        assert (await server.http(user).get(f"/chats/{chat.id}/passages/{index}")).status_code in (403, 404)

    closed = await serve(["Seven years."], documents={"sources": [folder], "show_passages": False})
    chat = await closed.engine.create_session(User("ada"))
    assert (await chat.run_turn("How long is the frame warranty?")).entries[0].notes["sources"]
    assert (await closed.http().get(f"/chats/{chat.id}/passages/0")).status_code == 404


async def test_the_page_shows_sources_as_text_under_the_last_answer_of_a_turn(folder, serve, browser):
    (folder / "<img src=x>.md").write_text("# `<b>Otters</b>`\nAn otter eats fish.")
    tools = ToolRegistry()
    tools.register(name="look", description="Look.", input_schema={"type": "object"}, handler=lambda a, c: "")
    server = await serve([["Looking.", ToolCall("look")], "Fish."], documents=folder, tools=tools)
    page = await browser.new_page()
    await page.goto(f"{server.url}/ui/#token=ada")
    await page.get_by_label("Message", exact=True).fill("What does an otter eat?")
    await page.keyboard.press("Enter")
    for _ in ("live", "after a reload"):
        last = page.locator(".assistant", has_text="Fish.")
        await expect(last.locator(".sources li")).to_have_text(
            ["<img src=x>.md <b>Otters</b>"], timeout=20_000
        )
        await expect(page.locator(".sources:visible")).to_have_count(1)
        await page.reload()
    first, second = server.model.requests
    assert first.system == second.system


async def test_a_file_that_hangs_or_crashes_the_converter_is_skipped_and_the_next_is_read(
    folder, monkeypatch, caplog
):
    program = folder.parent / "converter.py"
    program.write_text(
        "import json, signal, sys\n"
        "for line in sys.stdin.buffer:\n"
        "    text = sys.stdin.buffer.read(json.loads(line)['size']).decode()\n"
        "    {'hang': signal.pause, 'crash': sys.exit}.get(text, str)()\n"
        "    print(f'done {len(text)}', text, sep='\\n', end='', flush=True)\n"
    )
    monkeypatch.setattr("hal_engine.plugins.conversion.converter.PROGRAM", str(program))
    for name, text in {"a.pdf": "hang", "b.pdf": "crash", "c.pdf": "otter"}.items():
        (folder / name).write_text(text)
    [(_, sources)] = await ask({"sources": [folder], "timeout_seconds": 1.5}, "otter")
    assert sources == [("c.pdf", "")]
    assert "a.pdf: it took over 1.5 seconds" in caplog.text
    assert "b.pdf: it crashed the converter" in caplog.text


async def test_only_related_documents_are_sources(folder):
    expected = {
        "What are the opening hours?": ["opening-hours.md"],
        "How long is the frame warranty?": ["warranty.pdf"],
        "What does a tandem cost?": ["rentals.html"],
        "How much?": ["rentals.html"],
        "Thanks, bye": [],
        "Vielen Dank, tschüss!": [],
        "Thanks! When are you open, and can I return a helmet?": ["opening-hours.md", "returns.txt"],
    }
    found = await ask(SAMPLES / "documents", *expected)
    assert [sorted(name for name, _ in sources) for _, sources in found] == [*expected.values()]
    *_, (_, sources) = await ask({"sources": [SAMPLES / "documents"], "min_relevance": 0}, "Tandems?", "Bye")
    assert sources
