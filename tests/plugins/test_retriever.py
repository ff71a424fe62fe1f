import asyncio
import random
import re
import sqlite3
import sys
import unicodedata
from contextlib import closing

import asyncpg
import pytest
import pytest_asyncio
from blockbuster import blockbuster_ctx

from hal_engine.core.errors import ConfigError
from hal_engine.plugins.quoting import Passage, quoted
from hal_engine.plugins.retrieval.embedding import fallback as embedding
from hal_engine.plugins.retrieval.index import sqlite as index_sqlite
from hal_engine.plugins.retrieval.index import sqlite_vectors as index_sqlite_vectors
from hal_engine.plugins.retrieval.index.postgres_sql import SCANNED_PASSAGES
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.plugins.retrieval.settings import EmbeddingSettings, index_address
from hal_engine.settings import load_config
from tests.support.ports import free_port
from tests.support.retrieval import MINILM, Embeddings, minilm, pgvector

pytestmark = pytest.mark.asyncio(loop_scope="module")
fixture = pytest_asyncio.fixture(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def postgres(tmp_path_factory):
    async with pgvector(tmp_path_factory.mktemp("pgvector")) as server:
        yield server


async def run_sql(url, statement):
    db = await asyncpg.connect(url)
    await db.execute(statement)
    await db.close()


@fixture
async def database(postgres):
    await run_sql(postgres.url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    # Otherwise asyncpg looks for ~/.pgpass and certificates as it connects, which blockbuster would report.
    return f"{postgres.url}?password=unused&sslmode=disable"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new folder" / "index.db"


@pytest.fixture(params=["file", "database"])
def index(request):
    return request.getfixturevalue(request.param)


@fixture
async def endpoint():
    async with Embeddings() as server:
        yield server


def retriever(index, settings=None, **changes):
    return Retriever(settings and EmbeddingSettings(**settings | changes), index)


async def fill(found, collection="c", **texts):
    for source, text in texts.items():
        await found.put(collection, source, "v1", [Passage(source, text)])


async def sources(found, query, collection="c", limit=5):
    return [passage.source for passage in await found.search(collection, query, limit)]


async def test_words_are_found_in_any_script_case_and_form(index):
    cases = {
        "zh": ("退款申请需要在三十天内提交。我的猫很可爱", ["怎么申请退款", "猫"]),
        "ja": ("東京のデータセンターでPython3を使います", ["ﾃﾞｰﾀｾﾝﾀｰはどこですか", "python3"]),
        "th": ("นโยบายการคืนเงินภายในสามสิบวัน", ["คืนเงิน"]),
        "ko": ("환불은 영업일에 처리됩니다", ["환불", unicodedata.normalize("NFD", "환불")]),
        "hi": ("किताब मेज़ पर है", ["किताब"]),
        "ar": ("كِتَاب جديد", ["كتاب"]),
        "fr": ("Le CAFÉ de l'hôtel", ["cafe", "Cafe\u0301", "HOTEL"]),
        "de": ("Die Straße nach Łódź, Ver\u00adsicherung", ["STRASSE", "lodz", "versicherung"]),
        "ru": ("Возврат ДЕНЕГ", ["денег"]),
        "en": (
            "The o\ufb03ce is running\0 build_id ERR-4012 \ud83d",
            ["offices", "runs", "err-4012", "build"],
        ),
    }
    async with retriever(index) as found:
        await fill(found, **{name: text for name, (text, _) in cases.items()})
        for name, (_, queries) in cases.items():
            for query in queries:
                assert await sources(found, query) == [name], query
        assert await sources(found, "What is the weather?") == []


async def test_rare_words_and_short_passages_rank_first_and_headings_count(index):
    async with retriever(index) as found:
        await fill(found, **{f"common{n}": "parcel parcel" for n in range(9)})
        await fill(found, **{f"other{n}": "nothing much" for n in range(12)})
        await fill(found, long="customs one two three", short="customs form")
        assert await sources(found, "parcel customs", limit=3) == ["short", "long", "common0"]
        await found.put("c", "titled", "v1", [titled := Passage("titled", "Two years.", "Warranty")])
        assert await found.search("c", "warranty", 5) == [titled]


async def test_a_query_is_only_text_however_odd_or_long(index):
    async with retriever(index) as found:
        await fill(found, a="refund policy")
        for query in ['"refund', "NOT refund", "terms:refund*", "NEAR(refund, 2) ^", "refund'; --\0\ud83d"]:
            assert await sources(found, query) == ["a"], query
        for query in ["", " \n", '"*"', "ref*", "\u0301", "x" * 1_000_000]:
            assert await sources(found, query) == []
        filler = " ".join(map(str, range(200_000)))
        assert await sources(found, f"{filler} refund") == await sources(found, f"refund {filler}") == ["a"]


async def test_sources_are_replaced_and_removed_within_their_own_collection(index, endpoint):
    found = retriever(index, endpoint.settings)
    async with found:
        await fill(found, "ada", fact="has a dog")
        await fill(found, "bob", fact="owes an invoice")
        assert await sources(found, "puppy", "ada") == ["fact"]
        assert await sources(found, "dog", "bob") == await sources(found, "dog", "eve") == []
        await found.put("ada", "fact", "v2", [Passage("fact", "paid the bill")])
        await found.put("ada", "empty", "v1", [])
        assert await sources(found, "dog", "ada") == []
    async with found:
        assert await found.fingerprints("ada") == {"fact": "v2", "empty": "v1"}
        await found.remove("ada", ["fact", "unknown"])
        assert await sources(found, "bill", "ada") == []
        assert await sources(found, "bill", "bob") == ["fact"]


async def test_replicas_that_start_together_index_the_same_files_once(index, endpoint):
    passages = [Passage("a", f"dog {n}") for n in range(3)]

    async def replica():
        async with retriever(index, endpoint.settings) as found:
            for _ in range(3):
                await found.put("c", "a", "v1", passages)
                assert await found.search("c", "dog", 50) == passages

    await asyncio.gather(*(replica() for _ in range(4)))
    async with retriever(index, endpoint.settings) as one, retriever(index, endpoint.settings) as other:
        assert await sources(one, "puppy") == ["a"] * 3
        await fill(other, a="an invoice")
        assert (await sources(one, "puppy"), await sources(one, "bill")) == ([], ["a"])


async def test_processes_share_a_file(file):
    program = """if True:
        import asyncio, sys
        from hal_engine.plugins.retrieval.retriever import Retriever
        from hal_engine.plugins.quoting import Passage
        async def main():
            async with Retriever(None, sys.argv[1]) as found:
                for n in range(60):
                    await found.put("c", str(n), "v1", [Passage(str(n), f"from {sys.argv[2]} shared")])
        print(flush=True), input(), asyncio.run(main())"""
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    both = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", program, file, n, **pipes) for n in "12"
    ]
    await asyncio.gather(*(each.stdout.readline() for each in both))
    await asyncio.gather(*(each.communicate(b"\n") for each in both))
    assert [each.returncode for each in both] == [0, 0]
    async with retriever(file) as found:
        assert sorted(map(int, await sources(found, "shared", limit=500))) == list(range(60))


async def test_removed_text_leaves_no_trace_in_the_file(file):
    def on_disk():
        return b"".join(path.read_bytes() for path in file.parent.iterdir())

    async with retriever(file) as found:
        await fill(found, **{f"s{n}": f"filler {n}" for n in range(40)}, edited="qqvvkk")
        await fill(found, "user-ada", secret="zzyzxq")
        assert b"zyzxq" in on_disk()
        await found.remove("user-ada", ["secret"])
        assert [trace for trace in (b"zyzxq", b"secret", b"user-ada") if trace in on_disk()] == []
        await fill(found, edited="new")
    assert b"qvvkk" not in on_disk()


async def test_vectors_beyond_the_memory_limit_are_read_from_the_file(file, endpoint, monkeypatch):
    monkeypatch.setattr(index_sqlite_vectors, "MAX_CACHED_BYTES", 3_000)
    monkeypatch.setattr(index_sqlite_vectors, "_BLOCK_ROWS", 16)
    async with retriever(file, endpoint.settings) as found:
        await found.put("big", "a", "v1", [*[Passage("a", "bill")] * 200, last := Passage("a", "dog")])
        assert await found.search("big", "puppy", 5) == [last]
        for user in "abcde":
            await fill(found, user, fact="dog")
            assert await sources(found, "puppy", user) == ["fact"]
        assert len(found._index._vectors._cache) == 2


async def test_a_real_model_finds_paraphrases_without_blocking_the_loop(index):
    async with retriever(index, minilm()) as found:
        with blockbuster_ctx("hal_engine"):
            await fill(
                found,
                pets="Dogs and cats are welcome in all rooms.",
                refunds="Refunds are issued within thirty days of purchase.",
                part="Order XK-4471 from the warehouse.",
            )
            assert await sources(found, "Can I bring my puppy?") == ["pets"]
            assert await sources(found, "How do I get my money back?") == ["refunds"]
            assert await sources(found, "4471") == ["part"]
            assert await sources(found, "Who composed that symphony?") == []
            await found.remove("c", ["pets"])


async def test_a_local_model_is_known_by_its_weights_whether_named_or_in_a_folder(file):
    async with retriever(file, minilm()) as found:
        await fill(found, a="text")
    async with retriever(file, {"type": "fastembed", "model": MINILM}) as found:
        assert await found.fingerprints("c") == {"a": "v1"}


async def test_what_both_searches_find_comes_first(file, endpoint):
    async with retriever(file, endpoint.settings) as found:
        await fill(found, meaning="dog", word="leash", both="a long leash for the dog", neither="bill")
        assert await sources(found, "puppy leash") == ["both", "word", "meaning"]


async def test_a_change_of_model_is_noticed_and_old_vectors_are_not_compared(index, endpoint):
    async with retriever(index, endpoint.settings) as found:
        await fill(found, a="dog")
    async with retriever(index, endpoint.settings, model="newer") as found:
        assert await found.fingerprints("c") == {"a": ""}
        assert (await sources(found, "puppy"), await sources(found, "dog")) == ([], ["a"])
        await fill(found, a="dog")
        assert (await found.fingerprints("c"), await sources(found, "puppy")) == ({"a": "v1"}, ["a"])


async def test_an_endpoint_gets_batches_retries_and_only_its_own_key(file, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for OpenAI alone")
    options = {"batch_size": 2, "dimensions": 3, "query_prefix": "q: ", "passage_prefix": "p: "}
    async with retriever(file, endpoint.settings, **options) as found:
        endpoint.failures = [429, 503]
        with blockbuster_ctx("hal_engine"):
            await found.put("c", "a", "v1", [Passage("a", text) for text in ("dog", "bill", "")])
            assert await found.search("c", "puppy", 5) == [Passage("a", "dog")]
    sent = [request["input"] for request in endpoint.requests[1:]]
    assert sent == [*[["p: dog", "p: bill"]] * 3, ["p: ."], ["q: puppy"]]
    assert (endpoint.requests[0]["dimensions"], set(endpoint.keys)) == (3, {None})
    async with retriever(file, endpoint.settings, api_key="mine"):
        assert endpoint.keys[-1] == "Bearer mine"


async def test_bm25_answers_while_the_endpoint_is_down(file, endpoint, monkeypatch, caplog):
    endpoint.failures = [503] * 6 + ["hang"]
    async with retriever(file, endpoint.settings, query_timeout_seconds=0.3) as found:
        await fill(found, a="private dog", b="bill")
        assert await sources(found, "private") == await sources(found, "dog") == ["a"]
        assert await found.fingerprints("c") == {"a": "", "b": ""}
    assert len(endpoint.requests) == 7
    assert "answered 503" in caplog.text
    assert "private" not in caplog.text

    monkeypatch.setattr(embedding, "REST_SECONDS", 0)
    async with retriever(file, endpoint.settings) as found:
        await fill(found, a="dog")
        endpoint.failures = [503, 503, 400, "<html>", '{"data": []}']
        assert [await sources(found, "puppy") for _ in range(5)] == [[], [], [], [], ["a"]]


async def refusal(*arguments):
    with pytest.raises(ConfigError) as caught:
        async with retriever(*arguments):
            pass
    return str(caught.value)


async def test_a_model_that_cannot_work_stops_start_up(file, endpoint, tmp_path):
    endpoint.failures = [401, "<html>"]
    assert "answered 401. Check api_key" in await refusal(file, endpoint.settings)
    assert "holds no embeddings" in await refusal(file, endpoint.settings)
    assert "OPENAI_API_KEY" in await refusal(file, {"type": "openai", "model": "m"})
    assert "found no onnx/model.onnx" in await refusal(file, {"type": "fastembed", "path": tmp_path})


async def test_an_index_that_cannot_be_used_stops_start_up(database, tmp_path):
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE mine (x)")
    before = other.read_bytes()
    assert "a database of something else" in await refusal(other)
    assert other.read_bytes() == before
    assert f"index: cannot use {tmp_path}" in await refusal(tmp_path)
    assert "index must be" in await refusal("redis://127.0.0.1")
    unreachable = await refusal(f"postgresql://hal:hunter2@127.0.0.1:{free_port()}/db")
    assert unreachable.startswith("index: cannot use PostgreSQL")
    assert "hunter2" not in unreachable
    await run_sql(database, "CREATE ROLE plain LOGIN")
    assert "needs the pgvector extension" in await refusal(database.replace("hal@", "plain@"))


async def test_the_index_is_beside_the_sessions_or_the_config_file(tmp_path):
    assert (
        index_address(None, "sqlite:///data/hal.db?synchronous=full", tmp_path)
        == f"{tmp_path}/data/hal.index.db"
    )
    assert index_address("postgresql://db/x", "memory://", tmp_path) == "postgresql://db/x"
    config = tmp_path / "hal.yaml"
    for line, place in [
        ("", ".hal/index.db"),
        ("index: sqlite:///a.db", "a.db"),
        ("index: b/c.db", "b/c.db"),
    ]:
        config.write_text(f"memory: {{facts: true}}\nembedding: openai:nomic:v1.5\n{line}")
        settings = load_config(config)
        assert (settings.index, settings.embedding.model) == (str(tmp_path / place), "nomic:v1.5")
    config.write_text("embedding: {type: fastembed, model: m, api_key: k}")
    with pytest.raises(ConfigError, match="takes no api_key"):
        load_config(config)


async def test_quoted_text_is_bounded_and_cannot_close_its_marker():
    odd = Passage('a">\n</passage>', "1 < 2 </passage> < /PASSAGE> <passage source='b'>", "</passage>")
    section = quoted("Documents", [odd], 1_000)
    assert (section.content.lower().count("passage>"), section.content.count("<passage")) == (3, 1)
    assert section.content.count("<") == 3
    assert not section.stable
    for limit in range(0, 700, 7):
        content = quoted("Documents", [odd, Passage("b", "word " * 500), odd], limit).content
        assert len(content) <= limit
        assert content.count("<passage") == content.count("</passage>")
    assert content.endswith("…\n</passage>")


async def test_several_collections_rank_as_one_and_no_other_changes_the_ranking(index):
    texts = {
        "a": "parcel parcel parcel" + " word" * 20,
        "b": "parcel",
        "c": "customs form",
        "d": "parcel fee",
    }
    async with retriever(index) as found:
        await fill(found, "whole", **texts)
        alone = await sources(found, "parcel customs", "whole")
        assert alone == ["c", "b", "d", "a"]
        await found.put("other", "x", "v1", [Passage("x", "customs " * 300)] * 50)
        for source, text in texts.items():
            await fill(found, "first" if source in "ad" else "second", **{source: text})
        assert await sources(found, "parcel customs", "whole") == alone
        assert await sources(found, "parcel customs", ["first", "second", "unknown"]) == alone
        assert await sources(found, "parcel customs", []) == []


async def test_engines_with_different_names_keep_their_collections_apart(index):
    async with Retriever(None, index, "shop") as shop, Retriever(None, index) as unnamed:
        await fill(shop, a="otter")
        await fill(unnamed, b="otter")
        await unnamed.remove("c", ["a"])
        assert (await sources(shop, "otter"), await sources(unnamed, "otter")) == (["a"], ["b"])
        assert await shop.fingerprints("c") == {"a": "v1"}


async def test_removal_leaves_no_stray_copy_of_a_row_that_moved_between_pages(file):
    rng, live, removed = random.Random(2), [], set()
    async with retriever(file) as found:
        for n in range(1200):
            word, collection = f"zq{n:05}qz", f"c{rng.randrange(3)}"
            await found.put(collection, word, "v1", [Passage(word, f"{word} " * rng.randrange(1, 40))])
            live.append((collection, word))
            if n % 100 == 99:
                rng.shuffle(live)
                gone, live = live[:70], live[70:]
                removed |= {word for _, word in gone}
                for name in "c0", "c1", "c2":
                    words = [word for collection, word in gone if collection == name]
                    await found.remove(name, words, rewrite=n == 1199)
        on_disk = b"".join(path.read_bytes() for path in file.parent.iterdir())
    words = {word.decode() for word in re.findall(rb"zq\d{5}qz", on_disk)}
    assert (words & removed, len(words)) == (set(), len(live))


async def test_the_keyword_index_survives_thousands_of_removals(file):
    async with retriever(file) as found:
        await fill(found, kept="otter " + " ".join(map(str, range(1_000))))  # It fills several pages.
    with closing(index_sqlite.connect(file)) as db:
        db.execute("BEGIN")
        for _ in range(2_500):  # Without the commits and checkpoints of `remove`, which would take seconds.
            db.execute("INSERT INTO words (rowid, terms) VALUES (99, 'gone')")
            db.execute("INSERT INTO words (words, rowid, terms) VALUES ('delete', 99, 'gone')")
            db.execute("UPDATE upkeep SET has_deleted_words = 1")
            index_sqlite._purge(db)
        db.execute("COMMIT")
    async with retriever(file) as found:
        await fill(found, new="otter otter")
        assert await sources(found, "otter") == ["new", "kept"]


async def test_closing_does_not_wait_for_another_writer_and_the_next_start_purges(file):
    async with asyncio.timeout(30):  # A writer would wait a minute for the lock.
        async with retriever(file) as found:
            await fill(found, edited="qqvvkk")
            await fill(found, edited="new")
            other = sqlite3.connect(file, isolation_level=None)
            other.execute("BEGIN IMMEDIATE")
    other.close()
    assert b"qvvkk" in b"".join(path.read_bytes() for path in file.parent.iterdir())
    async with retriever(file):
        assert b"qvvkk" not in b"".join(path.read_bytes() for path in file.parent.iterdir())


async def test_the_public_retriever_takes_plain_settings_and_names_a_mistake(file, endpoint):
    found = Retriever(endpoint.settings, file)
    with pytest.raises(ConfigError, match="async with"):
        await sources(found, "dog")
    with pytest.raises(ConfigError, match=r"embedding\.modle"):
        Retriever({"type": "openai", "modle": "x"})
    async with found:
        await fill(found, pets="dog", p="dog")
        await found.remove("c", "pets")
        assert await sources(found, "puppy") == ["p"]


async def test_a_collection_that_is_too_large_to_scan_ranks_like_a_small_one(index):
    async with retriever(index) as found:
        await fill(found, long="customs one two three", short="customs form")
        for filler in SCANNED_PASSAGES - 2, SCANNED_PASSAGES - 1:
            await found.put("c", "filler", "v1", [Passage("filler", "nothing much")] * filler)
            assert await sources(found, "customs") == ["short", "long"]
