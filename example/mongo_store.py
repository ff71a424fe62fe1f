"""A session store of your own, on MongoDB. It needs `pip install pymongo`, and a replica set.

engine = create_hal_engine(session_store=MongoStore("mongodb://127.0.0.1/chats?replicaSet=rs0"))
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import Any, Self, TypeVar

from pymongo import AsyncMongoClient
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.errors import DuplicateKeyError
from pymongo.read_concern import ReadConcern

from hal_engine import Head, Page

T = TypeVar("T")
Document = dict[str, Any]


class MongoStore:
    """Keeps a document for each head and one for each record, since a whole log can outgrow a document."""

    def __init__(self, url: str) -> None:
        self._url = url

    async def __aenter__(self) -> Self:
        # An append must outlast a failover, and a read must see it, whatever the address asks for.
        self._client = AsyncMongoClient[Document](self._url, w="majority", readPreference="primary")
        database = self._client.get_default_database("hal")
        self._heads, self._records = database["hal_heads"], database["hal_records"]
        try:
            await self._records.create_index(["log", "position"], unique=True)
            await self._heads.create_index(["kind", "updated_at", "_id"])
            await self._heads.create_index(["kind", "owner", "updated_at", "_id"])
            await self._heads.create_index("wake_at")
            if "setName" not in (hello := await database.command("hello")) and hello.get("msg") != "isdbgrid":
                raise RuntimeError("MongoDB has no transactions here. Start it with --replSet.")
        except BaseException:
            await self._client.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        async def write(session: AsyncClientSession) -> bool:
            # If a first append comes second, its upsert meets the other's _id and is refused.
            where, is_first = {"_id": session_id, "length": expected_length}, expected_length == 0
            replaced = await self._heads.replace_one(where, asdict(head), upsert=is_first, session=session)
            if not (is_first or replaced.matched_count):
                return False
            numbered = enumerate(records, expected_length)
            rows = [{"log": session_id, "position": position, "data": data} for position, data in numbered]
            await self._records.insert_many(rows, session=session)
            return True

        try:
            return await self._atomically(write)
        except DuplicateKeyError:
            return False

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        async def read(session: AsyncClientSession) -> Page | None:
            head = await self._heads.find_one({"_id": session_id}, {"_id": False}, session=session)
            if head is None:
                return None
            end = min(after + limit, head["length"])
            where = {"log": session_id, "position": {"$gte": after, "$lt": end}}
            rows = (
                await self._records.find(where, session=session).sort("position").to_list()
                if end > after
                else []
            )
            return Page(Head(**head), [row["data"] for row in rows])

        return await self._atomically(read)

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> list[Head]:
        where: Document = {"kind": kind} if owner is None else {"kind": kind, "owner": owner}
        if before:
            at, id = before
            where["$or"] = [{"updated_at": {"$lt": at}}, {"updated_at": at, "_id": {"$lt": id}}]
        newest = self._heads.find(where, {"_id": False}).sort([("updated_at", -1), ("_id", -1)])
        # To MongoDB, a limit of 0 means no limit.
        return [Head(**head) async for head in newest.limit(limit)] if limit else []

    async def due(self, now: float, limit: int) -> list[str]:
        earliest = self._heads.find({"wake_at": {"$lte": now}}, {"_id": True}).sort("wake_at")
        return [head["_id"] async for head in earliest.limit(limit)] if limit else []

    async def delete(self, session_id: str) -> None:
        async def delete(session: AsyncClientSession) -> None:
            await self._heads.delete_one({"_id": session_id}, session=session)
            await self._records.delete_many({"log": session_id}, session=session)

        await self._atomically(delete)

    async def _atomically(self, work: Callable[[AsyncClientSession], Awaitable[T]]) -> T:
        """Run `work` in a transaction, and again if it conflicts with another."""
        async with self._client.start_session() as session:
            return await session.with_transaction(work, ReadConcern("snapshot"))
