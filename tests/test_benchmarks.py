import json
import subprocess
import sys
from xml.etree import ElementTree

import aiohttp
import pytest
from websockets.asyncio.server import serve

from benchmarks.bill.caches import Block, Breakpoints, Input, LongestPrefix, Prompt, claude, gpt_5_6
from benchmarks.catalog import PYTHON_PEERS
from benchmarks.driver import Driver
from benchmarks.process import ROOT, Failure, Process
from benchmarks.question import Question
from benchmarks.report import report
from benchmarks.run import Results
from benchmarks.workloads.streams import SHORT
from tests.support.programs import need

QUESTION = Question(tokens=3, per_second=0, number=7)


def rows(markdown):
    cells = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines() if "|" in line
    ]
    return {name: rest for name, *rest in cells}


def test_a_tiny_run_gives_a_table_and_a_chart(tmp_path):
    need("taskset")
    table, chart = tmp_path / "table.md", tmp_path / "chart.svg"
    options = "--servers=hal,relay", "--work=paced,short,burst", "--rounds=1", "--scale=0.02"
    command = sys.executable, "-m", "benchmarks", *options, f"--table={table}", f"--chart={chart}"
    run = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")

    assert run.returncode == 0, run.stderr
    assert run.stdout == table.read_text(encoding="utf-8")
    printed = rows(run.stdout)
    assert printed["Figure"] == ["hal", "relay"]
    assert all(float(cpu) > 0 for cpu in printed[SHORT])
    assert len(ElementTree.parse(chart).findall(".//{*}g/{*}rect")) == 3 * 2


@pytest.mark.parametrize(
    ("deltas", "status", "complaint"),
    [
        (["7:", " quick"], "done", "wrong answer"),
        (["7:", " brown", " quick"], "done", "wrong answer"),
        (["7:", " quick", " brown", " brown"], "done", "wrong answer"),
        (["8:", " quick", " brown"], "done", "wrong answer"),
        (["7:", " quick", " brown"], "failed", "turn failed"),
    ],
    ids=["lost", "out of order", "repeated", "another turn's", "failed"],
)
async def test_a_wrong_answer_is_caught(deltas, status, complaint):
    async def answer(socket):
        await socket.send(json.dumps({"type": "connected"}))
        for pieces, ending in (["7: quick", " brown"], "done"), (deltas, status):
            await socket.recv()
            for delta in pieces:
                await socket.send(json.dumps({"type": "entry_delta", "delta": delta}))
            await socket.send(json.dumps({"type": "stream_end", "status": ending}))

    async with serve(answer, "127.0.0.1", 0) as server, aiohttp.ClientSession() as http:
        process = Process(pid=0, port=server.sockets[0].getsockname()[1], started_at=0)
        async with Driver(http, process).clients(1) as [client]:
            await client.ask(QUESTION)
            with pytest.raises(Failure, match=complaint):
                await client.ask(QUESTION)


def test_targets_compare_medians_and_a_missing_peer_is_not_hidden():
    peers = {peer.name: [cpu] for cpu, peer in enumerate(PYTHON_PEERS, start=5)}
    results = Results({SHORT: {"hal": [1, 3, 50], "relay": [1, 1, 1], **peers}})
    printed = rows(report(results, rounds=3, scale=1))
    assert printed["Short turn CPU ÷ the relay's"][:3] == ["4", "3.000", "yes"]
    assert printed["Short turn CPU ÷ the best Python peer's"][:3] == ["0.5", "0.600", "**no**"]

    del results.rounds[SHORT]["agno"]
    results.failures["agno", "short"] = "could not be installed"
    text = report(results, rounds=3, scale=1)
    assert rows(text)["Short turn CPU ÷ the best Python peer's"][2] == "not measured"
    assert "**agno** has no figure for short: could not be installed" in text


def block(role, letter, tokens, is_marked=False):
    return Block(role, letter.encode() * 4 * tokens, is_marked)


def test_the_oldest_cache_reads_a_long_enough_start_in_steps_and_writes_for_free():
    cache, sizes = LongestPrefix(), [(1300, "b"), (1300, "c"), (1000, "d")]
    starts = [Prompt([block("user", "a", size), block("user", end, 10)]) for size, end in sizes]
    assert [*map(cache.use, starts)] == [Input(1310), Input(1310, read=1280), Input(1010)]


def test_claudes_cache_reads_only_what_a_mark_wrote_within_twenty_blocks():
    cache, first = Breakpoints(claude), block("user", "a", 2000)

    def use(*blocks):
        return cache.use(Prompt([*blocks[:-1], blocks[-1]._replace(is_marked=True)]))

    assert use(block("user", "a", 1000)) == Input(1000)
    assert use(first, block("user", "b", 10)) == Input(2010, written=2010)
    assert use(first) == Input(2000, written=2000)
    assert use(first, *[block("user", "c", 1)] * 19) == Input(2019, read=2000, written=19)
    assert use(first, *[block("user", "d", 1)] * 20) == Input(2020, written=2020)


def test_gpt_5_6_writes_after_the_last_message_unless_the_request_is_explicit():
    cache, question = Breakpoints(gpt_5_6), block("user", "a", 2000)
    rest = block("assistant", "b", 100), block("user", "c", 10)
    assert cache.use(Prompt([question])) == Input(2000, written=2000)
    assert cache.use(Prompt([question, *rest], is_explicit=True)) == Input(2110)
    marked = question._replace(is_marked=True)
    assert cache.use(Prompt([marked, *rest], is_explicit=True)) == Input(2110, read=2000)
    assert cache.use(Prompt([question, *rest])) == Input(2110, read=2000, written=110)
