"""The npm package in client/: packed, installed in a Vite and React app, type-checked and run in Chromium."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from playwright.async_api import expect

from hal_engine import ProviderError, ToolCall, ToolRegistry
from hal_engine.transport.ui.browser_client import joined_source
from tests.support.browser import press, say
from tests.support.node.driver import documented, install
from tests.support.programs import need
from tests.support.server import Server, eventually

ROOT = Path(__file__).parents[2]
PACKAGE, APP = ROOT / "client", ROOT / "tests/support/react_app"
DOCUMENTED_URL = "https://chat.example/hal"
RENDER_ON_A_SERVER = """
import { createElement } from "react";
import { renderToString } from "react-dom/server";
import { useHalChat } from "hal-engine-client/react";
const Status = () => useHalChat({ url: "/hal", guest: true, storage: true }).status;
console.log(renderToString(createElement(Status)));
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_app(folder):
    """Install the packed package in a copy of the app, and check the types of the documented examples."""
    npm, app = need("npm"), folder / "app"
    install(PACKAGE)
    install(APP)
    run(npm, "pack", "--pack-destination", folder, cwd=PACKAGE)
    shutil.copytree(APP, app, ignore=shutil.ignore_patterns("node_modules", "package.json"))
    (folder / "node_modules").symlink_to(APP / "node_modules")  # The app finds React in its parent folder.
    (app / "package.json").write_text('{"type": "module"}')
    run(npm, "install", "--offline", "--no-audit", *folder.glob("*.tgz"), cwd=app)

    (app / "Chat.tsx").write_text(documented("clients/react.md", "Chat.tsx"))
    (app / "served.js").write_text(joined_source())
    example = documented("clients/browser-client.md", "chat.js")
    for name, module in ("with_served.ts", "./served.js"), ("with_package.ts", "hal-engine-client"):
        (app / name).write_text(example.replace(f"{DOCUMENTED_URL}/ui/hal-client.js", module))
    run(APP / "node_modules/.bin/tsc", cwd=app)
    # Only in React's development build does StrictMode mount each component twice.
    run(APP / "node_modules/.bin/vite", "build", "--minify", "false", cwd=app, NODE_ENV="development")
    return app


class Shop:
    """The built app in a page, on an origin that is not the engine's."""

    def __init__(self, page, app):
        self.page, self.app = page, app
        self.server: Server | None = None
        self.sockets = []
        page.on("websocket", lambda socket: self.sockets.append(socket))

    async def send_file(self, request):
        path = self.app / "dist" / (request.match_info["path"] or "index.html")
        if not path.is_file():
            raise web.HTTPNotFound
        text = path.read_text().replace(DOCUMENTED_URL, self.server.url)
        return web.Response(
            text=text, content_type="text/html" if path.suffix == ".html" else "text/javascript"
        )

    async def show(self, **props):
        await self.page.evaluate("(props) => show(props)", props)

    async def has_rows(self, *texts):
        await expect(self.page.get_by_role("listitem")).to_have_text(list(texts))


async def test_an_app_that_is_built_from_the_packed_package(page, serve, tmp_path):
    """This is one test so that the app is built once, however the tests are shared among processes."""
    shop, tools = Shop(page, await asyncio.to_thread(build_app, tmp_path)), ToolRegistry()
    assert run("node", "--input-type=module", "-e", RENDER_ON_A_SERVER, cwd=shop.app) == "closed\n"

    @tools.tool(needs_approval=True)
    async def pay() -> str:
        """Pay for the basket."""
        return "Paid."

    script = [ToolCall("add_to_basket", {"item": item}) for item in ("tea", "jam")]
    script += [
        "Added.",
        ToolCall("pay", {}),
        ProviderError("SERVICE_UNAVAILABLE", "Down."),
        "Hello, Bo.",
        "Hi.",
    ]
    routes = web.Application()
    routes.router.add_get("/{path:.*}", shop.send_file)
    async with Site(routes) as site:
        origin = f"http://shop.test:{site.port}"
        server = shop.server = await serve(script, tools=tools, transport={"cors_origin": [origin]})
        await page.goto(origin)
        await shop.show(token="ada")

        # The tool and the context see the state of the latest render, and no render opens another socket.
        await say(page, "Tea and jam")
        rows = ["Tea and jam", "add_to_basket: done", "add_to_basket: done", "Added."]
        await shop.has_rows(*rows)
        await expect(page.get_by_role("status")).to_have_text("tea, jam")
        await say(page, "Pay")
        await press(page, "Allow")
        rows += ["Pay", "pay: done"]
        await shop.has_rows(*rows)
        await expect(page.get_by_role("alert")).to_be_visible()
        await expect(page.get_by_role("button", name="Stop")).to_be_hidden()
        assert re.findall(r"items\W+(\d)", str(server.model.requests[2].messages)) == ["1", "2"]
        assert ["jam" in server.model.requests[number].system for number in (0, 3)] == [False, True]
        assert len(shop.sockets) == 1

        # Another user sees nothing of that chat.
        await shop.show(token="bo")
        await shop.has_rows()
        await expect(page.get_by_role("alert")).to_be_hidden()
        await say(page, "Hi")
        await shop.has_rows("Hi", "Hello, Bo.")

        # The hook follows its sessionId. It reports an erased chat until the next message.
        [chat] = (await server.http().get("/chats")).json()["conversations"]
        await shop.show(token="ada", sessionId=chat["sessionId"])
        await shop.has_rows(*rows)
        await shop.show(token="ada", sessionId=None)
        await shop.has_rows()
        await shop.show(token="ada", sessionId=chat["sessionId"])
        await shop.has_rows(*rows)
        await server.http().delete(f"/chats/{chat['sessionId']}")
        await shop.has_rows()
        await expect(page.get_by_role("alert")).to_be_visible()
        await say(page, "Again")
        await shop.has_rows("Again", "Hi.")
        await expect(page.get_by_role("alert")).to_be_hidden()

        await page.evaluate("show(null)")
        await eventually(lambda: all(socket.is_closed() for socket in shop.sockets))


def test_the_package_has_the_version_of_the_engine():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert json.loads((PACKAGE / "package.json").read_text())["version"] == project["version"]
