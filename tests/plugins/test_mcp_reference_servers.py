"""The reference servers of the protocol's makers, from npm, over stdio."""

# ruff: noqa: F811
import asyncio
import json

from hal_engine.core.attachments import attached
from tests.support.mcp.engine import call, offered, start  # noqa: F401
from tests.support.node.driver import install
from tests.support.process import ROOT
from tests.support.programs import need

FOLDER = ROOT / "tests/support/mcp"


async def reference(name, *args, **settings):
    await asyncio.to_thread(install, FOLDER)
    program = FOLDER / f"node_modules/.bin/mcp-server-{name}"
    return {"name": name, "command": need("node"), "args": [str(program), *map(str, args)], **settings}


def images_in(request):
    return [(image.name, image.data[1:4]) for image in attached(request.messages)]


async def test_the_everything_server_instructs_shows_an_image_and_asks_for_a_form(start, caplog):
    settings = {"images": True, "elicitation": True, "needs_approval": False, "deny": ["gzip-*"]}
    server, client = await start(await reference("everything", "stdio", **settings))
    assert "is skipped" not in caplog.text
    assert await call(client, "everything__get-sum", a=2, b=3) == "The sum of 2 and 3 is 5."
    assert "<mcp_instructions>\n# Everything Server" in server.model.requests[0].system
    assert "temperature" in json.loads(
        await call(client, "everything__get-structured-content", location="Chicago")
    )
    assert "[Image: image-1.png]" in await call(client, "everything__get-tiny-image")
    assert images_in(server.model.requests[-1]) == [("image-1.png", b"PNG")]

    reply = await client.ask('["everything__trigger-elicitation-request"]')
    while reply.status == "waiting":
        question = [frame for frame in reply.frames if frame.get("question")][-1]
        first = question["options"][0]
        reply = await client.answer(
            question["options"][:2] if question.get("multiple") else "Ada" if first == "Decline" else first
        )
    content = json.loads(reply.text.partition("Raw result:")[2])["content"]
    assert (content["name"], content["check"], content["integer"]) == ("Ada", True, 42)


async def test_the_filesystem_server_writes_after_an_approval_and_refuses_other_folders(start, tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (inside / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n and so on")
    server, client = await start(await reference("filesystem", inside))
    assert len(offered(server)) == 14
    write = ["filesystem__write_file", {"path": str(inside / "a.txt"), "content": "Grüße"}]
    assert (await client.ask(json.dumps(write))).status == "waiting"
    await client.decide("allow")
    assert (inside / "a.txt").read_text(encoding="utf-8") == "Grüße"
    assert await call(client, "filesystem__read_text_file", path=str(inside / "a.txt")) == "Grüße"
    assert "Access denied" in await call(client, "filesystem__list_directory", path=str(tmp_path))
    assert client.entries[-2]["status"] == "failed"
    shown = await call(client, "filesystem__read_media_file", path=str(inside / "dot.png"))
    assert (shown, images_in(server.model.requests[-1])) == ("[Not shown: image of type image/png]", [])
