"""The package of docs/extend/build-a-plugin.md, built and installed as its reader would."""

import subprocess
import sys

import pytest
from playwright.async_api import expect

from hal_engine import ToolCall, load_config
from tests.support.server import eventually
from tests.test_docs import ROOT, blocks


@pytest.fixture
def config(tmp_path, monkeypatch):
    for language in "toml", "python", "js", "yaml":
        for title, text in blocks(ROOT / "docs/extend/build-a-plugin.md", language):
            path = tmp_path / "source" / title
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    # The build uses the hatchling of the dev extra, so pip needs no index and no settings.
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, *offline, "--target", tmp_path / "site", tmp_path / "source"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield load_config(tmp_path / "source/assistant/hal.yaml")
    assert sys.modules.pop("hal_reminders").__file__.startswith(str(tmp_path / "site"))


async def test_a_reminder_is_shown_listed_and_sent_after_a_restart(config, serve, browser, tmp_path):
    settings = {"plugins": config.plugins, "session_store": f"sqlite:///{tmp_path}/hal.db"}
    first = await serve(
        [
            [ToolCall("remind", {"text": f"<b>{n}", "seconds": 600})] if n % 2 == 0 else "Set."
            for n in range(8)
        ],
        **settings,
    )
    tab = await first.connect()
    for _ in range(4):
        await tab.ask("Remind me")
    assert (await first.http().get("/reminders")).json() == ["<b>4", "<b>2", "<b>0"]
    assert (await first.http("bo").get("/reminders")).json() == []
    page = await browser.new_page()
    await page.goto(f"{first.url}/ui/#token=ada&chat={tab.session_id}")
    await expect(page.locator('[data-note="reminder"]').first).to_have_text("Reminder set: <b>0")
    await first.engine.stop()

    second = await serve(**settings)
    second.clock.skip(600)
    await eventually(lambda: len(second.model.requests) == 3)
    assert (await second.http().get("/reminders")).json() == []
