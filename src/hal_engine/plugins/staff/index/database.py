"""What the index needs from a database, and the schema that SQLite and PostgreSQL share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

FORMAT_VERSION = 1

Row = Sequence[Any]
Batch = tuple[str, Sequence[Sequence[object]]]
"""A statement, and the parameters of each of its runs."""


class Database(Protocol):
    """Statements name their parameters `$1`, `$2` and so on. Any method raises if the database fails."""

    find_in_text: str
    """The SQL function that gives the position of one text in another, from 1, or else 0."""
    has_terms: str
    """The condition that a session has every term of the parameter `{}`, by way of the inverted index."""

    def opened(self) -> AbstractAsyncContextManager[None]:
        """Connect, and create the tables if there are none. Raises ConfigError."""
        ...

    def encode_terms(self, terms: Sequence[str]) -> object:
        """The parameter for `has_terms`."""
        ...

    async def read(self, query: str, *values: object) -> Sequence[Row]: ...

    async def write(
        self, query: str, values: Sequence[object], decide: Callable[[Sequence[Row]], Sequence[Batch]]
    ) -> None:
        """Run a query, and then the statements that `decide` makes of its rows, while nobody else writes."""
        ...

    async def scrub(self) -> None:
        """Remove what deleted rows have left in the database's files, as far as the database can."""
        ...


def shared_schema(*, key: str, serial: str, text: str, blob: str) -> str:
    """The tables, in the column types of one database.

    `tenant` and `user_id` are hashes that include the engine's name. `statuses` has a bit for each status.
    """
    belongs = f"number {key} NOT NULL REFERENCES hal_staff_sessions ON DELETE CASCADE"
    return f"""
CREATE TABLE hal_staff_sessions (
    number {serial} PRIMARY KEY, engine {text} NOT NULL, id {text} NOT NULL, chat_id {text} NOT NULL,
    kind {text} NOT NULL, owner {text} NOT NULL, tenant {text} NOT NULL, user_id {text} NOT NULL,
    length bigint NOT NULL, updated_at float8 NOT NULL, agent {text} NOT NULL, statuses integer NOT NULL,
    summary {blob} NOT NULL
);
CREATE UNIQUE INDEX hal_staff_by_id ON hal_staff_sessions (id, engine);
CREATE INDEX hal_staff_children ON hal_staff_sessions (chat_id) WHERE kind = 'child';
CREATE INDEX hal_staff_by_engine ON hal_staff_sessions (engine, kind, updated_at, id, agent);
CREATE INDEX hal_staff_by_tenant ON hal_staff_sessions (tenant, kind, updated_at, id, agent);
CREATE INDEX hal_staff_by_user ON hal_staff_sessions (user_id, kind, tenant, updated_at, id);
CREATE INDEX hal_staff_flagged_by_engine ON hal_staff_sessions (engine, kind, updated_at, id, agent, statuses)
    WHERE statuses > 0;
CREATE INDEX hal_staff_flagged_by_tenant ON hal_staff_sessions (tenant, kind, updated_at, id, agent, statuses)
    WHERE statuses > 0;

CREATE TABLE hal_staff_words (
    {belongs} PRIMARY KEY, terms {text} NOT NULL, positions {blob} NOT NULL
);

CREATE TABLE hal_staff_approvals (
    {belongs}, key {text} NOT NULL, engine {text} NOT NULL, tenant {text} NOT NULL, owner {text} NOT NULL,
    at float8 NOT NULL, until float8 NOT NULL, referral {blob} NOT NULL, PRIMARY KEY (number, key)
);
CREATE INDEX hal_staff_approvals_by_tenant ON hal_staff_approvals (tenant, at, key, until);
CREATE INDEX hal_staff_approvals_by_engine ON hal_staff_approvals (engine, at, key, until);

CREATE TABLE hal_staff_figures (
    {belongs}, day integer NOT NULL, name {text} NOT NULL, tenant {text} NOT NULL, amount float8 NOT NULL,
    PRIMARY KEY (number, day, name)
);
CREATE INDEX hal_staff_figures_by_tenant ON hal_staff_figures (tenant, day, name, amount);
"""
