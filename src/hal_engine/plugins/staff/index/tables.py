"""Every statement that reads or writes the index. They are the same for SQLite and PostgreSQL."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from hal_engine.core import records as r
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.kinds import CHILD, SESSION
from hal_engine.plugins.staff.index.database import Batch, Database, Row
from hal_engine.plugins.staff.index.summary import STATUSES, IndexedSession, Status, Summary
from hal_engine.plugins.staff.index.words import POSITION, Words

Cursor = tuple[float, str]
"""A place in a list: a time, and a text that orders the rows of the same time."""

_RECENT_PER_RESULT = 20
"""A search first looks through this many of the latest chats for each result that it wants."""

_NUMBER = "(SELECT number FROM hal_staff_sessions WHERE engine = $1 AND id = $2)"
_PUT_SESSION = """
    INSERT INTO hal_staff_sessions
        (engine, id, chat_id, kind, owner, tenant, user_id, length, updated_at, agent, statuses, summary)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
    ON CONFLICT (id, engine) DO UPDATE
    SET length = $8, updated_at = $9, agent = $10, statuses = $11, summary = $12
"""
_PUT_WORDS = f"""
    INSERT INTO hal_staff_words VALUES ({_NUMBER}, $3, $4)
    ON CONFLICT (number) DO UPDATE SET terms = excluded.terms, positions = excluded.positions
"""
_CLEAR_APPROVALS = f"DELETE FROM hal_staff_approvals WHERE number = {_NUMBER}"
_ADD_APPROVAL = f"INSERT INTO hal_staff_approvals VALUES ({_NUMBER}, $3, $1, $4, $5, $6, $7, $8)"
_ADD_TO_FIGURE = f"""
    INSERT INTO hal_staff_figures VALUES ({_NUMBER}, $3, $4, $5, $6)
    ON CONFLICT (number, day, name) DO UPDATE SET amount = hal_staff_figures.amount + excluded.amount
"""
_REMOVE = "DELETE FROM hal_staff_sessions WHERE engine = $1 AND id = $2"
_REMOVE_CHILDREN = (
    f"DELETE FROM hal_staff_sessions WHERE chat_id = $2 AND kind = '{CHILD}' AND engine || '' = $1"
)
_PUTS = (_PUT_SESSION, _PUT_WORDS, _CLEAR_APPROVALS, _ADD_APPROVAL, _ADD_TO_FIGURE)


@dataclass(frozen=True, slots=True)
class Scope:
    """Whose chats a query covers: one tenant's, or else everyone's, or only those of `owners`."""

    tenant_key: str | None
    owners: Collection[str] | None = None


@dataclass(frozen=True, slots=True)
class ChatFilter:
    terms: Sequence[str] = ()
    status: Status | None = None
    user_id: str | None = None
    agent: str | None = None
    since: float | None = None
    until: float | None = None
    """The chat was last active at or after `since`, and before `until`."""


class ListedChat(NamedTuple):
    cursor: Cursor
    owner: str
    id: str
    summary: Summary
    position: int | None
    """In a search, the position of the latest record that has the first term."""


class ListedApproval(NamedTuple):
    cursor: Cursor
    owner: str
    session_id: str
    chat_id: str
    referral: r.Referred


class Progress(NamedTuple):
    """How much of a session's log the index has taken in."""

    length: int
    owner: str


@dataclass(frozen=True, slots=True)
class Update:
    """The statements that bring one session up to date, if the index still has `expected_length` of it."""

    id: str
    expected_length: int
    runs: dict[str, list[Sequence[object]]]


class _Where:
    """Collects the conditions of a query, and their parameters."""

    def __init__(self) -> None:
        self.values: list[object] = []
        self._conditions: list[str] = []

    def __str__(self) -> str:
        return " AND ".join(self._conditions)

    def parameter(self, value: object) -> str:
        self.values.append(value)
        return f"${len(self.values)}"

    def add(self, condition: str, *values: object) -> "_Where":
        """Each `{}` in the condition stands for one of the values."""
        self._conditions.append(condition.format(*map(self.parameter, values)))
        return self

    def among(self, column: str, values: Iterable[object]) -> "_Where":
        return self.add(f"{column} IN ({', '.join(map(self.parameter, values)) or 'NULL'})")


class Tables:
    """The part of the index that belongs to the engine of one name."""

    def __init__(self, database: Database, engine: str) -> None:
        self._db, self._engine = database, engine

    def tenant_key(self, tenant: str | None) -> str:
        """Stands for a tenant in the tables. It is also a term of each of that tenant's chats."""
        return _digest(self._engine, tenant)

    # Following the logs

    async def progress(self, ids: Collection[str]) -> dict[str, Progress]:
        where = self._with_ids(ids)
        rows = await self._db.read(
            f"SELECT id, length, owner FROM hal_staff_sessions WHERE {where}", *where.values
        )
        return {id: Progress(length, owner) for id, length, owner in rows}

    async def lengths(self, kind: str, before: Cursor | None, limit: int) -> list[tuple[Cursor, int]]:
        """The sessions of a kind, in the order in which the store finds their heads."""
        where = _Where().add("engine = {} AND kind = {}", self._engine, kind)
        rows = await self._db.read(_latest("updated_at, id, length", where, before, limit), *where.values)
        return [((updated_at, id), length) for updated_at, id, length in rows]

    async def load(self, ids: Collection[str]) -> dict[str, IndexedSession]:
        where = self._with_ids(ids)
        query = f"""
            SELECT id, chat_id, owner, summary, terms, positions, length
            FROM hal_staff_sessions LEFT JOIN hal_staff_words USING (number) WHERE {where}
        """
        return {
            id: IndexedSession(
                id, chat_id, owner, _decode_summary(summary), Words(terms or "", at or b""), length
            )
            for id, chat_id, owner, summary, terms, at, length in await self._db.read(query, *where.values)
        }

    def update_of(self, session: IndexedSession, title: str, updated_at: float) -> Update:
        """Does no I/O, and may be called in a thread."""
        key, summary, user = (self._engine, session.id), session.summary, User.from_owner(session.owner)
        tenant = self.tenant_key(user.tenant)
        kind = CHILD if session.is_child else SESSION
        whose = session.owner, tenant, _digest(self._engine, user.id)
        state = summary.agent, sum(map(_bit, summary.statuses)), msgspec.json.encode(summary)
        words = None if session.is_child else session.words.encode(title, tenant)
        approvals = [
            (_digest(session.id, id), tenant, session.owner, each.at, each.until, r.encode(each))
            for id, each in summary.referrals.items()
        ]
        runs: dict[str, list[Sequence[object]]] = {
            _PUT_SESSION: [(*key, session.chat_id, kind, *whose, session.length, updated_at, *state)],
            _PUT_WORDS: [(*key, *words)] if words else [],
            _CLEAR_APPROVALS: [key] if session.stored_length else [],
            _ADD_APPROVAL: [(*key, *approval) for approval in approvals],
            _ADD_TO_FIGURE: [(*key, *figure, tenant, amount) for figure, amount in session.figures.items()],
        }
        return Update(session.id, session.stored_length, runs)

    async def apply(self, updates: Sequence[Update]) -> set[str]:
        """Store the updates. Return the ids of those that were left out, since another replica came first."""
        refused: set[str] = set()

        def decide(rows: Sequence[Row]) -> list[Batch]:
            lengths = {id: length for id, length in rows}  # noqa: C416  (A row is no tuple to mypy.)
            refused.update(each.id for each in updates if each.expected_length != lengths.get(each.id, 0))
            accepted = [each for each in updates if each.id not in refused]
            return [(put, [run for each in accepted for run in each.runs[put]]) for put in _PUTS]

        where = self._with_ids([each.id for each in updates])
        await self._db.write(f"SELECT id, length FROM hal_staff_sessions WHERE {where}", where.values, decide)
        return refused

    async def remove(self, ids: Collection[str]) -> None:
        """Remove sessions, and the children of those that are chats."""
        keys = [(self._engine, id) for id in ids]
        await self._db.write("SELECT 1", (), lambda _: [(_REMOVE, keys), (_REMOVE_CHILDREN, keys)])

    async def remove_user(self, user: User) -> None:
        remove = "DELETE FROM hal_staff_sessions WHERE user_id = $1 AND owner = $2"
        await self._db.write(
            "SELECT 1", (), lambda _: [(remove, [(_digest(self._engine, user.id), user.owner)])]
        )

    def _with_ids(self, ids: Collection[str]) -> _Where:
        # The concatenation keeps a planner from walking all of the engine's sessions.
        return _Where().among("id", ids).add("engine || '' = {}", self._engine)

    # Lists

    async def chats(
        self, scope: Scope, wanted: ChatFilter, before: Cursor | None, limit: int
    ) -> list[ListedChat]:
        """The chats that were last active before a cursor, latest first."""
        if wanted.terms:
            numbers = await self._search(scope, wanted, before, limit)
            where = _Where().among("number", numbers)
            position = self._position_of(where.parameter(f" {wanted.terms[0]} "))
            query = f"""
                SELECT updated_at, id, owner, summary, {position}
                FROM hal_staff_sessions JOIN hal_staff_words USING (number) WHERE {where}
            """
        else:
            where = self._chats_where(scope, wanted)
            query = _latest("updated_at, id, owner, summary, NULL", where, before, limit)
        chats = [
            ListedChat(
                (at, id), owner, id, _decode_summary(summary), position and POSITION.unpack(position)[0]
            )
            for at, id, owner, summary, position in await self._db.read(query, *where.values)
        ]
        return sorted(chats, key=lambda chat: chat.cursor, reverse=True)

    async def _search(self, scope: Scope, wanted: ChatFilter, before: Cursor | None, limit: int) -> list[int]:
        """An inverted index gives its matches in no useful order, so it is slow for a common word.

        Such a word fills a page from the latest chats alone. The inverted index finds the rarer ones.
        """
        where, recent_count = self._chats_where(scope, wanted), limit * _RECENT_PER_RESULT
        recent = _latest("number, updated_at, id", where, before, recent_count)
        has_all = " AND ".join(
            f"{self._db.find_in_text}(terms, {where.parameter(f' {term} ')}) > 0" for term in wanted.terms
        )
        query = f"""
            SELECT number, (SELECT {has_all} FROM hal_staff_words WHERE number = recent.number)
            FROM ({recent}) recent ORDER BY updated_at DESC, id DESC
        """
        rows = await self._db.read(query, *where.values)
        found = [number for number, matches in rows if matches]
        if len(found) >= limit or len(rows) < recent_count:
            return found[:limit]
        terms = [*wanted.terms, scope.tenant_key] if scope.tenant_key else wanted.terms
        where = self._chats_where(scope, wanted).add(self._db.has_terms, self._db.encode_terms(terms))
        return [
            number
            for (number,) in await self._db.read(_latest("number", where, before, limit), *where.values)
        ]

    def _position_of(self, spaced_term: str) -> str:
        """SQL for the bytes of a term's position. The spaces before the term give its ordinal."""
        earlier = f"substr(terms, 1, {self._db.find_in_text}(terms, {spaced_term}) - 1)"
        ordinal = f"length({earlier}) - length(replace({earlier}, ' ', ''))"
        return f"substr(positions, ({ordinal}) * {POSITION.size} + 1, {POSITION.size})"

    def _chats_where(self, scope: Scope, wanted: ChatFilter) -> _Where:
        where = self._within(scope).add(f"kind = '{SESSION}'")
        if wanted.status:
            where.add("statuses > 0 AND statuses & {} > 0", _bit(wanted.status))
        if wanted.user_id is not None:
            where.add("user_id = {}", _digest(self._engine, wanted.user_id))
        if wanted.agent is not None:
            where.add("agent = {}", wanted.agent)
        if wanted.since is not None:
            where.add("updated_at >= {}", wanted.since)
        if wanted.until is not None:
            where.add("updated_at < {}", wanted.until)
        return where

    async def approvals(
        self, scope: Scope, now: float, after: Cursor | None, limit: int
    ) -> list[ListedApproval]:
        """The calls that wait for an approver, oldest first."""
        where = self._within(scope).add("until > {}", now)
        if after:
            where.add("(at, key) > ({}, {})", *after)
        query = f"""
            SELECT at, key, owner, id, chat_id, referral FROM hal_staff_sessions JOIN (
                SELECT number, at, key, referral FROM hal_staff_approvals WHERE {where}
                ORDER BY at, key LIMIT {limit}
            ) waiting USING (number) ORDER BY at, key
        """
        return [
            ListedApproval((at, key), owner, id, chat_id, msgspec.json.decode(referral, type=r.Referred))
            for at, key, owner, id, chat_id, referral in await self._db.read(query, *where.values)
        ]

    # Sums

    async def counts(self, scope: Scope, now: float) -> dict[str, int]:
        """How many calls wait for an approver, and how many chats have each status."""
        where = self._within(scope).add("until > {}", now)
        [(approvals,)] = await self._db.read(
            f"SELECT count(*) FROM hal_staff_approvals WHERE {where}", *where.values
        )
        where = self._within(scope).add(f"kind = '{SESSION}' AND statuses > 0")
        query = f"SELECT statuses, count(*) FROM hal_staff_sessions WHERE {where} GROUP BY statuses"
        counts = Counter[str]({"approvals": approvals} | dict.fromkeys(STATUSES, 0))
        for bits, count in await self._db.read(query, *where.values):
            counts.update({status: count for status in STATUSES if bits & _bit(status)})
        return dict(counts)

    async def figures(self, scope: Scope, first_day: int) -> dict[int, dict[str, float]]:
        """By day and then by name, the sum of each figure."""
        where = _Where().add("day >= {}", first_day)
        if scope.tenant_key:
            source = "hal_staff_figures"
            where.add("tenant = {}", scope.tenant_key)
        else:
            source = "hal_staff_sessions JOIN hal_staff_figures USING (number)"
            self._within(scope, where)
        query = f"SELECT day, name, sum(amount) FROM {source} WHERE {where} GROUP BY day, name"
        sums = defaultdict[int, dict[str, float]](dict)
        for day, name, amount in await self._db.read(query, *where.values):
            sums[day][name] = amount
        return sums

    async def owners_to_count(self, limit: int) -> list[str]:
        """The users who have a waiting call or a chat with a status, last active first."""
        source = f"""(
            SELECT owner, updated_at FROM hal_staff_sessions
            WHERE engine = $1 AND kind = '{SESSION}' AND statuses > 0
            UNION ALL SELECT owner, at FROM hal_staff_approvals WHERE engine = $1
        ) counted"""
        return await self._owners(source, limit)

    async def owners_active_since(self, since: float, limit: int) -> list[str]:
        """The users with a chat that was active since then, last active first."""
        source = f"hal_staff_sessions WHERE engine = $1 AND kind = '{SESSION}' AND updated_at >= $2"
        return await self._owners(source, limit, since)

    async def _owners(self, source: str, limit: int, *values: object) -> list[str]:
        query = f"SELECT owner FROM {source} GROUP BY owner ORDER BY max(updated_at) DESC LIMIT {limit}"
        return [owner for (owner,) in await self._db.read(query, self._engine, *values)]

    def _within(self, scope: Scope, where: _Where | None = None) -> _Where:
        where = where or _Where()
        if scope.tenant_key:
            return where.add("tenant = {}", scope.tenant_key)
        where.add("engine = {}", self._engine)
        return where if scope.owners is None else where.among("owner", scope.owners)


def _latest(columns: str, where: _Where, before: Cursor | None, limit: int) -> str:
    """The query for a page of sessions, last active first. It adds the cursor to `where`."""
    if before:
        where.add("(updated_at, id) < ({}, {})", *before)
    order = "ORDER BY updated_at DESC, id DESC"
    return f"SELECT {columns} FROM hal_staff_sessions WHERE {where} {order} LIMIT {limit}"


def _bit(status: Status) -> int:
    return 1 << STATUSES.index(status)


def _digest(*parts: str | None) -> str:
    """A short key for texts that may be too long for an index, or hold characters that SQL cannot."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


_decode_summary = msgspec.json.Decoder(Summary).decode
