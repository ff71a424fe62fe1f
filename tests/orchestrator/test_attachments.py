from base64 import b64encode

import pytest

from hal_engine import HalError, Hooks, ProviderError, User
from hal_engine.stores import MemoryStore
from tests.support.server import eventually, order

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 3000
PDF = b"\xef\xbb\xbf%PDF-1.7 a report"


def upload(name, data):
    return {"name": name, "data": b64encode(data).decode()}


async def test_a_file_reaches_the_model_and_its_owner_but_not_the_log(serve, monkeypatch):
    monkeypatch.setattr("hal_engine.orchestrator.storage.log.TOMBSTONE_SECONDS", 0)
    server = await serve(session_store=(store := MemoryStore()))
    client, http = await server.connect(), server.http()
    await client.ask("Look", attachments=[upload('ä"\r\n.jpg', PNG), upload("r.pdf", PDF)])
    await client.ask("And now?")
    sent = server.model.requests[-1].messages[0].attachments
    assert [(file.media_type, file.data) for file in sent] == [("image/png", PNG), ("application/pdf", PDF)]
    assert sum(map(len, (await store.read(client.session_id, 0, 100)).records)) < 10_000

    shown = (await server.connect(client.session_id)).entries[0]["attachments"][0]
    assert shown == {"id": sent[0].id, "name": 'ä" .jpg', "mediaType": "image/png", "size": len(PNG)}
    chat, path = f"/chats/{client.session_id}", f"/files/{shown['id']}"
    fork = f"/chats/{(await http.post(f'{chat}/fork', json={'index': 1})).json()['id']}"
    assert (await server.http("bob").get(chat + path)).status_code == 403
    assert (await http.get(f"{chat}/files/%00")).status_code == 404
    await http.delete(chat)

    async def only_the_copies_are_left():
        return len(await store.find("file", None, None, 10)) == 2

    await eventually(only_the_copies_are_left)
    response = await http.get(fork + path)
    assert response.content == PNG
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%A4%22%20.jpg"


@pytest.mark.parametrize(
    ("attachments", "cause"),
    [
        ([upload("a.png", b"<svg/>")], "a.png is not a PDF"),
        ([upload("big.png", PNG)], "big.png has 768008 bytes"),
        ([upload("r.pdf", PDF)] * 11, "10 attachments"),
        ([{"name": "a", "data": "not base64"}], "base64"),
    ],
)
async def test_a_bad_file_refuses_its_message(serve, attachments, cause):
    client = await (await serve(orchestrator={"max_attachment_bytes": 1000})).connect()
    reply = await client.ask("Look", attachments=attachments)
    assert (order(reply.frames), reply.status) == ("error end", "rejected")
    assert cause in reply.error["message"]


async def test_a_file_that_the_vendor_refuses_does_not_fail_later_turns(serve):
    server = await serve(["Nice", ProviderError("UPSTREAM_ERROR", "Refused."), "Fine"])
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("One", attachments=[("good.png", PNG)])
    await chat.run_turn("Two", attachments=[("damaged.pdf", PDF)])
    await chat.run_turn("Three")
    one, _, two, _ = server.model.requests[-1].messages
    assert (one.attachments[0].data, two.attachments) == (PNG, ())
    assert "cannot see the attached file damaged.pdf" in two.content


async def test_the_newest_files_that_fit_one_call_are_sent(serve):
    server = await serve()
    chat = await server.engine.create_session(User("ada"))
    for number in range(4):
        await chat.run_turn("Look", attachments=[(f"{number}.png", PNG.ljust(4_000_000 + number))])
    messages = server.model.requests[-1].messages[::2]
    assert [[file.name for file in m.attachments] for m in messages] == [[], ["1.png"], ["2.png"], ["3.png"]]


async def test_a_file_needs_no_text_and_names_the_chat(serve):
    hooks = Hooks(before_user_input=lambda event: event.content.strip())
    server = await serve(["Seen."], orchestrator={"hooks": hooks})
    chat = await server.engine.create_session(User("ada"))
    assert (await chat.run_turn(" ", attachments={"report.pdf": b"%PDF-1.7"})).text == "Seen."
    assert (await chat.entries())[0].content == ""
    assert server.model.requests[0].messages[0].content == "[See the attachment.]"
    (listed,) = await server.engine.list_sessions(User("ada"))
    assert listed.title == "report.pdf"
    with pytest.raises(HalError, match="must not be blank"):
        await chat.run_turn(" ")
