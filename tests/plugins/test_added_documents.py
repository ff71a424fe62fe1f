"""Documents that change while the engine runs: through `engine.documents`, or in a folder."""

# ruff: noqa: ASYNC240

import asyncio
import random
import shutil
import unicodedata
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from benchmarks.retrieval import tenants
from hal_engine import ConfigError, HalError, MockProvider, Plugin, Retriever, User, create_hal_engine
from hal_engine.factory import build_engine
from hal_engine.settings import load_config, parse_settings
from tests.support.retrieval import Embeddings, pgvector
from tests.support.server import eventually

EXAMPLES = Path(__file__).parent / "samples" / "documents"
ACME, GLOBEX = {"tenants": ["acme"]}, {"tenants": ["globex"]}
ADA, BOB = User("ada", "acme"), User("bob", "globex")


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def replica(index="index.db", **settings):
    return create_hal_engine(
        **{"documents": True, "session_store": "sqlite:///s.db", "index": index} | settings
    )


async def texts(engine, user=ADA, query="otter", **options):
    return sorted(each.text for each in await engine.documents.search(user, query, **options))


async def until(read, expected):
    async def has_arrived():
        return await read() == expected

    await eventually(has_arrived)


def on_disk(pattern="*.db*"):
    return b"".join(path.read_bytes() for path in Path().glob(pattern))


async def test_tenants_use_one_name_without_touching_each_other():
    Path("terms.md").write_text("otter terms")
    model = MockProvider()
    async with replica(documents="terms.md", provider=model) as engine:
        documents = engine.documents
        added = await documents.add("faq.md", "# Fur\notter acme", audience=ACME)
        await documents.add("faq.md", b"otter globex", audience=GLOBEX)
        result = await (await engine.create_session(ADA)).run_turn("otter fur")
        assert result.entries[0].notes["sources"]["sources"][0] == {"source": "faq.md", "heading": "Fur"}
        assert ["acme" in model.requests[0].system, "globex" in model.requests[0].system] == [True, False]

        assert await texts(engine) == ["otter acme", "otter terms"]
        assert await texts(engine, audience=ACME) == ["otter acme"]
        assert await texts(engine, audience=GLOBEX) == await texts(engine, audience=None) == []
        assert await documents.add("faq.md", "# Fur\r\notter acme", audience=added.audience) == added
        assert (await documents.list(audience=ACME), added.size) == ([added], 16)

        with pytest.raises(HalError, match="Several audiences"):
            await documents.remove("faq.md")
        assert not await documents.remove("faq.md", audience=None)
        assert [await documents.remove("faq.md", audience=ACME) for _ in range(2)] == [True, False]
        assert await texts(engine, BOB) == ["otter globex", "otter terms"]
        assert await documents.remove("faq.md")
        assert await documents.list() == []


@pytest.mark.parametrize("kind", ["own files", "one file", "PostgreSQL"])
async def test_replicas_agree_with_a_model_of_random_changes(kind, tmp_path_factory):
    rng = random.Random(1)
    audiences = [
        None,
        ACME,
        GLOBEX,
        {"scopes": ["staff"]},
        {"tenants": ["acme", "globex"], "scopes": ["staff"]},
    ]
    readers = [(ADA, {0, 1}), (User("bob", "globex", ["staff"]), {0, 2, 3, 4}), (User("eve"), {0})]
    expected = {}

    @asynccontextmanager
    async def indexes():
        if kind == "PostgreSQL":
            async with pgvector(tmp_path_factory.mktemp("pgvector")) as server:
                yield [server.url] * 2
        else:
            yield ["a.db", "b.db" if kind == "own files" else "a.db"]

    async def change(engine, key, text):
        name, audience = key[0], audiences[key[1]]
        if text:
            await engine.documents.add(name, text, audience=audience)
            expected[key] = text
        else:
            assert await engine.documents.remove(name, audience=audience) == bool(expected.pop(key, None))

    async def check(engine):
        for user, visible in readers:
            own = sorted(text for (_, audience), text in expected.items() if audience in visible)
            assert await texts(engine, user, limit=100) == own

    keys = [(name, audience) for name in ("a.md", "b/c.txt") for audience in range(len(audiences))]
    async with indexes() as (first, second), replica(first) as one, replica(second) as other:
        for step in range(12):
            changes = [(key, rng.random() < 0.7 and f"otter {step} {key}") for key in rng.sample(keys, 4)]
            await asyncio.gather(*(change(rng.choice([one, other]), *each) for each in changes))
            await check(one)
            await check(other)
    async with replica("new.db") as restarted:
        await check(restarted)
        assert len(await restarted.documents.list()) == len(expected)


async def test_removed_text_leaves_the_store_and_the_index_of_a_replica_that_nobody_asks():
    async with replica("a.db") as one, replica("b.db", orchestrator={"poll_seconds": 0.02}):
        await one.documents.add("qqvvkk.md", "otter zzyzxq")
        await eventually(lambda: b"zzyzxq" in on_disk("b.db*"))
        await one.documents.remove("qqvvkk.md")
        assert b"zzyzxq" not in on_disk("a.db*")
        await eventually(lambda: b"zzyzxq" not in on_disk("b.db*"))
    assert [trace for trace in (b"zzyzxq", b"qqvvkk") if trace in on_disk()] == []


async def test_a_replica_that_is_slow_to_index_answers_without_the_old_text():
    async with Embeddings() as endpoint:
        slow = replica("b.db", embedding=endpoint.settings, orchestrator={"poll_seconds": 60})
        async with replica("a.db") as one, slow:
            for name in "removed", "kept":
                await one.documents.add(name, f"otter {name}")
            assert await texts(slow) == ["otter kept", "otter removed"]
            await one.documents.add("long", "otter long")
            endpoint.failures.append("hang")
            searching = asyncio.create_task(texts(slow))
            await eventually(lambda: not endpoint.failures)
            await one.documents.remove("removed")
            assert await texts(slow) == ["otter kept"]
            await searching


async def test_assistants_that_share_only_an_index_or_have_other_names_stay_apart():
    engines = replica(), replica(session_store="memory://"), replica(name="shop")
    for number, engine in enumerate(engines):
        await engine.documents.add("faq.md", f"otter {number}")  # This opens the engine.
    for number, engine in enumerate(engines):
        assert await texts(engine) == [f"otter {number}"]
        await engine.stop()


async def test_formats_are_converted_together_and_a_cancelled_upload_reaches_nobody():
    async with replica() as engine:
        add = engine.documents.add
        await asyncio.gather(
            add("Warranty.PDF", (EXAMPLES / "warranty.pdf").read_bytes(), audience=ACME),
            add("page.html", "<meta charset=koi8-r><h1>Café</h1><p>otter é</p>", audience=ACME),
            add(unicodedata.normalize("NFD", "crêpe.txt"), "crêpe".encode("utf-16"), audience=ACME),
        )
        assert "seven years" in (await texts(engine, query="frame"))[0]
        assert await texts(engine, query="otter crepe") == ["crêpe", "otter é"]
        assert await engine.documents.remove("crêpe.txt")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(add("big.html", "<p>otter acme</p>" * 20_000, audience=ACME), 0.1)
        await add("small.html", "<p>otter globex</p>", audience=GLOBEX)
        assert await texts(engine, BOB) == ["otter globex"]


async def test_a_refused_document_names_the_cause_and_leaves_the_earlier_version():
    limits = {"max_file_bytes": 100, "max_added_documents": 2, "max_added_bytes": 30}
    async with replica(documents=limits) as engine:
        add = engine.documents.add
        await add("a.md", "otter", audience=ACME)
        for name, data, audience, cause in [
            ("a.md", " \n", ACME, "holds no text"),
            ("a.md", b"\0\1", ACME, "not text"),
            ("a.md", Path("a.md"), ACME, "bytes or str"),
            ("a.md", "x" * 101, ACME, "max_file_bytes"),
            ("a.md", "x" * 31, ACME, "max_added_bytes"),
            ("a.xls", b"x", ACME, "must end in one of"),
            *((name, "x", ACME, "1 to 200") for name in ("", "a\nb", "\ud83d", "a" * 201, None)),
            ("a.md", "x", {"tenant": "acme"}, "audience.tenant"),
            ("a.md", "x", {"tenants": [None]}, "audience.tenants.0"),
            ("a.md", "x", {}, "needs tenants or scopes"),
            ("a.md", "x", lambda user: True, "cannot be a function"),
        ]:
            with pytest.raises(HalError, match=cause):
                await add(name, data, audience=audience)
        assert await texts(engine) == ["otter"]
        racing = await asyncio.gather(
            *(add(name, "otter", audience=ACME) for name in "bcd"), return_exceptions=True
        )
        assert ["max_added_documents" in str(each) for each in racing].count(True) == 2
        assert len(await engine.documents.search(ADA, "otter")) == 2
        await add("b", "otter", audience=GLOBEX)


async def test_secrets_are_not_stored_and_a_later_rule_covers_earlier_documents():
    async with replica(redact={"secrets": {"key": "zzyzxq-12345"}}) as engine:
        await engine.documents.add("a.md", "otter zzyzxq-12345 qqvvkk-12345")
        assert b"zzyzxq" not in on_disk()
    async with replica(redact={"secrets": {"key": "zzyzxq-12345", "pin": "qqvvkk-12345"}}) as engine:
        assert await texts(engine) == ["otter [[key]] [[pin]]"]


async def test_text_that_a_crash_left_behind_is_deleted_once_it_is_old():
    logs = []
    settings = {
        "documents": True,
        "session_store": "sqlite:///s.db",
        "orchestrator": {"poll_seconds": 0.02},
        "plugins": [lambda host: logs.append(host.logs("document")) or Plugin("spy")],
    }

    async def names():
        return sorted(head.title for head in await logs[-1].find(None))

    async with build_engine(parse_settings(settings), lambda: 10_000) as engine:
        await engine.documents.add("kept.md", "otter")
        await logs[-1].append("10000-a", None, [b"otter"], title="old.md")
        await logs[-1].append("19000-b", None, [b"otter"], title="new.md")
    async with build_engine(parse_settings(settings), lambda: 20_000):
        await until(names, ["kept.md", "new.md"])


async def test_a_lifespan_can_add_documents_and_no_folder_is_needed():
    @asynccontextmanager
    async def seed():
        await engine.documents.add("a.md", "otter")
        yield

    async with (engine := create_hal_engine(documents={}, lifespan=seed)):
        assert await texts(engine) == ["otter"]
    Path("hal.yaml").write_text("documents: true")
    assert load_config("hal.yaml").documents.sources == []
    Path("hal.yaml").write_text("documents: false")
    with pytest.raises(ConfigError, match="no documents"):
        _ = build_engine(load_config("hal.yaml")).documents


async def test_edits_in_a_folder_are_picked_up_without_a_restart(monkeypatch):
    put, indexed = Retriever.put, []
    monkeypatch.setattr(Retriever, "put", lambda *given: indexed.append(given[2]) or put(*given))
    for release in "one", "two":
        Path(release).mkdir()
        Path(release, "same.md").write_text("otter same")
        Path(release, "a.md").write_text(f"otter {release}")
    Path("docs").symlink_to("one")
    watching = replica(documents={"sources": ["docs"], "watch_seconds": 0.01})
    async with watching, replica("off.db", documents={"sources": ["docs"], "watch_seconds": 0}) as frozen:
        indexed.clear()
        Path("docs/a.md").write_text("otter edited")
        Path("docs/sub").mkdir()
        Path("docs/sub/b.txt").write_text("otter new")
        await until(lambda: texts(watching), ["otter edited", "otter new", "otter same"])
        Path("next").symlink_to("two")
        Path("next").replace("docs")
        await until(lambda: texts(watching), ["otter same", "otter two"])
        assert "same.md" not in indexed
        shutil.rmtree("two")
        await until(lambda: texts(watching), [])
        Path("one").rename("two")
        await until(lambda: texts(watching), ["otter edited", "otter new", "otter same"])
        assert await texts(frozen) == ["otter one", "otter same"]


async def test_the_tenants_benchmark_finds_the_same_passages_as_alone(capsys):
    assert await tenants.main(2)
    assert "80 of 80" in capsys.readouterr().out
