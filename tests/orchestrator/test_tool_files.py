import pytest

from hal_engine import (
    MockProvider,
    Plugin,
    ProviderError,
    Ruling,
    ToolCall,
    ToolRegistry,
    ToolResult,
    User,
    create_hal_engine,
)
from hal_engine.core import records as r
from hal_engine.stores import MemoryStore

tools = ToolRegistry()
tools.tool(name="export", description="Export.")(
    lambda: ToolResult("Exported.", files=[("a.html", b"<script>"), ("b.csv", b"<script>"), ("empty", b"")])
)


async def test_a_tool_hands_its_owner_files_that_a_fork_keeps(serve):
    server = await serve([ToolCall("export"), "Here"], tools=tools)
    client, http = await server.connect(), server.http()
    await client.ask("Export")
    assert (await server.connect(client.session_id)).entries == client.entries
    chat, files = f"/chats/{client.session_id}", client.entries[1]["files"]
    assert [(f["name"], f["mediaType"]) for f in files[:2]] == [
        ("a.html", "text/html"),
        ("b.csv", "text/csv"),
    ]
    fork = f"/chats/{(await http.post(f'{chat}/fork', json={'index': 2})).json()['id']}"
    for file, data in zip(files, (b"<script>", b"<script>", b""), strict=True):
        response = await http.get(f"{fork}/files/{file['id']}")
        assert (response.content, response.headers["content-security-policy"]) == (data, "sandbox")
        assert response.headers["content-disposition"].endswith(file["name"])
        assert (await server.http("bob").get(f"{chat}/files/{file['id']}")).status_code == 403


async def test_the_model_is_told_when_files_are_too_large(serve):
    server = await serve([ToolCall("export"), "Sorry"], tools=tools, orchestrator={"max_tool_file_bytes": 10})
    await (await server.connect()).ask("Export")
    assert "did not get the files" in server.model.requests[-1].messages[-1].outputs[0].content


async def test_every_verdict_is_in_the_log_with_its_author(serve):
    rulings = iter([None, Ruling("deny", "Not on Fridays."), "ask", "ask"])
    plugin, store = Plugin("calendar", policy=lambda event: next(rulings)), MemoryStore()
    server = await serve(
        [*[ToolCall("export")] * 3, "Done"], tools=tools, plugins=[plugin], session_store=store
    )
    client = await server.connect()
    await client.ask("Export")
    await client.decide("allow")
    records = map(r.decode, (await store.read(client.session_id, 0, 100)).records)
    verdicts = [(j.verdict, j.by, j.reason) for j in records if isinstance(j, r.Judged)]
    assert verdicts == [
        ("allow", "", ""),
        ("deny", "calendar", "Not on Fridays."),
        *[("ask", "calendar", "")] * 2,
    ]
    assert "Not on Fridays." in server.model.requests[2].messages[-1].outputs[0].content


async def test_files_may_be_given_by_name(serve):
    tools = ToolRegistry()
    tools.tool(name="export")(lambda: ToolResult("Made.", files={"a.bin": b"\xff", "b.csv": "é"}))
    server = await serve([ToolCall("export"), "Here."], tools=tools)
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("Export.")
    files = [await chat.file(file.id) for file in (await chat.entries())[1].files]
    assert [(file.name, file.data) for file in files] == [("a.bin", b"\xff"), ("b.csv", "é".encode())]


PNG = b"\x89PNG\r\n\x1a\n..."


def camera(image):
    tools = ToolRegistry()
    tools.tool(name="camera")(lambda: ToolResult("Taken.", images={"cat.jpg": image}))
    return tools


async def test_the_model_and_the_user_get_a_tools_image_also_in_a_fork(serve):
    server = await serve([ToolCall("camera"), "A cat.", "Black."], tools=camera(PNG))
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("Look.")
    assert (await chat.file((await chat.entries())[1].files[0].id)).data == PNG
    await (await chat.fork(2)).run_turn("Which colour?")
    for request in server.model.requests[1:]:
        results, shown = request.messages[2:4]
        assert results.outputs[0].images == ()
        assert [(each.media_type, each.data) for each in shown.attachments] == [("image/png", PNG)]


@pytest.mark.parametrize(
    ("image", "note"),
    [(b"<svg/>", "each must be a PNG"), (PNG * 20, "there may be 10, of 100 bytes each")],
    ids=["type", "size"],
)
async def test_the_model_is_told_why_it_cannot_see_an_image(serve, image, note):
    limits = {"max_attachment_bytes": 100}
    server = await serve([ToolCall("camera"), "Sorry."], tools=camera(image), orchestrator=limits)
    await (await server.connect()).ask("Look.")
    assert note in server.model.requests[-1].messages[-1].outputs[0].content


async def test_a_model_that_accepts_no_images_is_told_so_in_the_result():
    async with create_hal_engine(provider={"type": "mock", "accepts": []}, tools=camera(PNG)) as engine:
        result = await (await engine.create_session(User("ada"))).run_turn("Use the camera.")
    assert "You cannot see the attached file cat.jpg." in result.text


async def test_an_image_that_the_vendor_refuses_does_not_fail_later_turns():
    model = MockProvider([ToolCall("camera"), ProviderError("UPSTREAM_ERROR", "Bad image."), "Hello."])
    async with create_hal_engine(provider=model, tools=camera(PNG)) as engine:
        chat = await engine.create_session(User("ada"))
        assert (await chat.run_turn("Look.")).status == "failed"
        await chat.run_turn("Hello?")
    assert "You cannot see the attached file" in model.requests[-1].messages[2].outputs[0].content
