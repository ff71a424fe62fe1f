"""The documented examples for assistant-ui and CopilotKit, with the real packages, in Chromium."""

import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.async_api import expect

from hal_engine import ToolCall, ToolMessage
from tests.support.node.driver import documented, install
from tests.support.node.stage import heard
from tests.support.process import ROOT

FOLDER = os.environ.get("HAL_TEST_FRONT_ENDS")
EXAMPLES = {"assistant-ui": "clients/ai-sdk.md", "copilotkit": "clients/ag-ui.md"}

pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="HAL_TEST_FRONT_ENDS names no folder to install them in"),
    pytest.mark.timeout(900),
]


@pytest.fixture(scope="module")
def site():
    """The origin of a site that has a page for each example."""
    folder = Path(FOLDER).absolute()
    shutil.copytree(ROOT / "tests/support/front_ends", folder, dirs_exist_ok=True)
    install(folder)
    for name, source in EXAMPLES.items():
        (folder / f"{name}.jsx").write_text(documented(source, f"{name}.jsx"))
        options = "--bundle", "--format=esm", "--jsx=automatic", "--loader:.css=empty", "--log-level=error"
        build = [folder / "node_modules/.bin/esbuild", f"{name}-page.jsx", "--outdir=site", *options]
        subprocess.run(build, cwd=folder, check=True)
        html = f'<meta charset="utf-8"><main></main><script type="module" src="{name}-page.js"></script>'
        (folder / "site" / f"{name}.html").write_text(html)
    handler = partial(SimpleHTTPRequestHandler, directory=folder / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


def navigate(request):
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return f"The browser said {last.outputs[0].content}"
    return ToolCall("open_page", {"path": f"/{last.content}"})


@pytest.mark.parametrize("name", EXAMPLES)
async def test_a_front_end_runs_a_browser_tool_in_each_turn(serve, site, page, name):
    server = await serve(navigate, transport={"cors_origin": site})
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(f"{site}/{name}.html?url={server.url}")

    async def ask_for(place):
        await page.get_by_role("textbox").first.fill(place)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(f'The browser said {{"opened":"/{place}"}}')).to_be_visible()
        assert page.url == f"{site}/{place}"

    await ask_for("cart")
    await ask_for("orders")
    assert (heard(server), len(server.model.requests)) == (["cart", "orders"], 4)
    assert [tool.description for tool in server.model.requests[0].tools] == ["Open a page of the shop."]

    if name == "copilotkit":
        assert "Oslo" in server.model.requests[0].system
    else:
        await page.get_by_role("button", name="Edit").nth(2).click()
        await ask_for("returns")
        assert heard(server) == ["cart", "returns"]
    assert [url for url in requested if not url.startswith((site, server.url))] == []
