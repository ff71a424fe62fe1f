"""A session that was open a moment ago is not read again, unless its log has changed."""

from hal_engine import MockProvider, User, create_hal_engine
from hal_engine.stores import MemoryStore
from tests.support.server import eventually

ADA = User("ada")


class CountingStore(MemoryStore):
    records_read = 0

    async def read(self, session_id, after, limit):
        page = await super().read(session_id, after, limit)
        self.records_read += len(page.records) if page else 0
        return page


async def test_a_recent_state_is_used_only_while_the_log_still_leads_to_it():
    store, model = CountingStore(), MockProvider()
    async with (
        create_hal_engine(provider=model, session_store=store) as here,
        create_hal_engine(session_store=store) as elsewhere,
    ):
        chat = await here.create_session(ADA)
        for number in range(10):
            await chat.run_turn(f"Message {number}")
        earlier = await store.read(chat.id, 0, 1_000)
        await chat.run_turn("Undone")
        await eventually(lambda: not here._orchestrator.runs)
        store.records_read = 0
        await chat.metadata()
        assert store.records_read == 1

        # A failover loses the last turn, and another replica then writes past it.
        await store.delete(chat.id)
        await store.append(chat.id, 0, earlier.records, earlier.head)
        for text in "One", "Two":
            await (await elsewhere.get_session(ADA, chat.id)).run_turn(text)
        await chat.run_turn("Three")
    assert [message.content for message in model.requests[-1].messages[-7::2]] == [
        "Message 9",
        "One",
        "Two",
        "Three",
    ]
