"""example/shop does what its README says, in a copy of its folder."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from tests.support.browser import press, say
from tests.support.process import ROOT
from tests.support.programs import need
from tests.support.warm_python import warm_python

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PORT": "0", "HAL_MODEL": "", "MAKEFLAGS": ""}


@pytest.fixture
def shop(tmp_path):
    left_by_a_run = shutil.ignore_patterns("*.db*", ".secret")
    return shutil.copytree(ROOT / "example/shop", tmp_path / "example/shop", ignore=left_by_a_run)


@asynccontextmanager
async def make_run(clone):
    """Yields the two links. It fails if the command prints anything else."""
    installed = f"BIN={Path(sys.executable).parent}", "--old-file=.venv/.base"
    command = need("make"), "--no-print-directory", "-f", ROOT / "Makefile", *installed, "run"
    process = await asyncio.create_subprocess_exec(
        *command, cwd=clone, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        lines = [(await process.stdout.readline()).decode().split() for _ in range(2)]
        assert [line[0] for line in lines] == ["Shop:", "Staff:"], lines
        yield [link for _, link in lines]
    finally:
        process.terminate()
        rest, _ = await process.communicate()
    assert [line for line in rest.splitlines() if not line.startswith(b"make")] == []


async def ask(page, message, answer):
    await say(page, message)
    await expect(page.locator(".prose").last).to_contain_text(answer)


async def test_each_shop_has_its_own_answers_and_staff_and_a_restart_keeps_a_refund(shop, tmp_path, page):
    async with make_run(tmp_path) as (link, _):
        await page.goto(link.partition("?")[0])
        await press(page, "Open the chat")
        await ask(page, "Where is order A-18?", "Please sign in")

        await page.goto(link)
        await ask(page, "How long do I have to return something?", "30 days")
        await ask(page, "Where is order A-18?", "is shipped")
        await expect(page.locator(".order-card")).to_have_text("A-18 · Dynamo lamp · shipped")
        await ask(page, "Please refund order A-17", "asked a supervisor")

        await page.get_by_role("link", name="Heron Books").click()
        await expect(page.get_by_text("Atlas of rivers")).to_be_visible()
        await ask(page, "How long do I have to return something?", "14 days")
        await page.get_by_role("link", name="Otter Cycles").click()
        await expect(page.locator(".prose").last).to_contain_text("asked a supervisor")
        await page.goto("about:blank")

    async with make_run(tmp_path) as (new_link, _):
        # The links have no key now, so the cookie of the first run must sign both people in.
        shops = f"http://{urlsplit(new_link).netloc}/shops"
        heron = await page.request.get(f"{shops}/heron/staff", max_redirects=0)
        bearer = {"Authorization": "Bearer " + heron.headers["location"].partition("#token=")[2]}
        approvals = await page.request.get(shops.replace("/shops", "/hal/staff/approvals"), headers=bearer)
        assert (await approvals.json())["approvals"] == []

        await page.goto(f"{shops}/otter/staff")
        await expect(page.get_by_text("€89 for: Leather saddle.")).to_be_visible()
        await page.get_by_text("How long do I have").click()
        await press(page, "Allow")
        await expect(page.locator(".prose").last).to_contain_text("€89 will be back")
        await page.goto(f"{shops}/otter")
        await expect(page.get_by_text("A-17 · €89 · refunded")).to_be_visible()

        await page.context.clear_cookies()
        for route in "staff", "token", "orders":
            assert (await page.request.get(f"{shops}/otter/{route}?key=wröng")).status == 401
    assert (shop / ".secret").stat().st_mode & 0o077 == 0


def test_the_eval_cases_pass(shop):
    command = [warm_python(), "-m", "hal_engine", "eval", "hal.yaml", "cases.yaml"]
    assert "100% (6/6)" in subprocess.check_output(command, cwd=shop, env=ENVIRONMENT, text=True)
