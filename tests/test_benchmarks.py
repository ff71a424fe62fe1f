import json
import subprocess
import sys
from xml.etree import ElementTree

import aiohttp
import pytest
from websockets.asyncio.server import serve

from benchmarks.bill.caches import Block, Breakpoints, Input, LongestPrefix, Prompt, claude, gpt_5_6
from benchmarks.calls import Count, compare
from benchmarks.catalog import PYTHON_PEERS
from benchmarks.driver import Driver
from benchmarks.model import call_tool
from benchmarks.process import ROOT, Failure, Process
from benchmarks.question import Question
from benchmarks.report import report
from benchmarks.run import Results
from benchmarks.workloads.capacity import largest
from benchmarks.workloads.streams import PACED, SHORT, TOOL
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
    options = "--servers=hal,relay", "--work=paced,short,burst,tool,rejoin", "--rounds=1", "--scale=0.03"
    command = sys.executable, "-m", "benchmarks", *options, f"--table={table}", f"--chart={chart}"
    run = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")

    assert run.returncode == 0, run.stderr
    assert run.stdout == table.read_text(encoding="utf-8")
    printed = rows(run.stdout)
    assert "| Figure | hal | relay |" in run.stdout
    assert all(float(cpu) > 0 for cpu in printed[SHORT] + printed[TOOL])
    assert printed["Bytes to rejoin: 20,000 entries ÷ 200"][2] == "yes"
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
    assert printed["Short turn CPU ÷ the relay's"] == ["3", "3.000", "yes"]
    assert printed["Short turn CPU ÷ the best Python peer's"] == ["0.5", "0.600", "**no**"]

    del results.rounds[SHORT]["agno"]
    results.failures["agno", "short"] = "could not be installed"
    text = report(results, rounds=3, scale=1)
    assert rows(text)["Short turn CPU ÷ the best Python peer's"][2] == "not measured"
    assert "**agno** has no figure for short: could not be installed" in text


def test_the_target_without_a_delta_window_is_judged_on_that_server():
    printed = rows(report(Results({PACED: {"hal": [7], "hal-no-window": [14], "relay": [10]}}), 1, 1))
    assert printed["Paced CPU ÷ the relay's"] == ["0.8", "0.700", "yes"]
    assert printed["Paced CPU with no delta window ÷ the relay's"] == ["1.3", "1.400", "**no**"]


def test_the_model_refuses_a_server_that_lacks_the_tool_or_gives_a_wrong_result():
    assert b'"tool_calls"' in call_tool(QUESTION, b'{"tools": ["look_up_order"]}')
    for request in b"{}", b'{"tools": ["look_up_order"], "tool_call_id": "call_7", "content": "Error"}':
        assert call_tool(QUESTION, request).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("guess", [2, 200])
@pytest.mark.parametrize("limit", [0, 1, 7, 199, 200, 1234])
async def test_the_search_for_capacity_ends_just_under_the_limit(limit, guess):
    async def holds(streams):
        return streams <= limit

    assert limit / 1.12 <= await largest(holds, guess) <= limit


def test_a_rise_in_calls_of_a_tenth_is_called_out_and_so_is_another_python():
    baseline = Count(2000, "3.11.7")
    assert compare(Count(2198, "3.11.9"), baseline).endswith(
        "2,000 on Python 3.11.7, so the change is +9.9%."
    )
    assert "has risen by 10%" in compare(Count(2200, "3.11.7"), baseline)
    assert "count differently" in compare(Count(2000, "3.13.1"), baseline)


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
