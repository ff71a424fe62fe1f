"""What the index keeps of one session, and the fold that makes it from the log."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

from hal_engine.core import records as r
from hal_engine.core.messages import Usage
from hal_engine.plugins.notes import FEEDBACK, HANDOFF, STAFF
from hal_engine.plugins.staff.index.figures import day_of, first_token_figure, model_suffix
from hal_engine.plugins.staff.index.words import Words, searchable_text

Status = Literal["needs_human", "with_staff", "failed", "rated_down"]
STATUSES: tuple[Status, ...] = get_args(Status)

RESOLVED = "resolved"
"""The note with which staff take a chat out of `failed` and `rated_down`. Its data is `{by}`."""
_REASON_CHARS = 200
"""How much of a failure's message or a rating's comment a list shows."""


class Summary(msgspec.Struct, omit_defaults=True):
    """All that the fold must remember in order to go on with later records."""

    agent: str = r.DEFAULT_AGENT
    turn_id: str | None = None
    """The id of the turn that is running or waiting."""
    awaits_token_since: float | None = None
    failure: str | None = None
    """Why the last turn failed, if it did and staff have not resolved that."""
    needs_human: bool = False
    handoff_reason: str | None = None
    held_by: str | None = None
    is_unanswered: bool = False
    """Neither the model nor staff have written since the user's last message."""
    is_owed_a_person: bool = False
    """No member of staff has written since the model asked for one."""
    ratings: dict[int, tuple[str, int]] = {}
    """By an entry's index, its rating and the day on which that was given."""
    models: dict[int, str] = {}
    """By an entry's index, the `model_suffix` of the answers from there to the next key. A post has none."""
    complaints: dict[int, str] = {}
    """By an entry's index, the comment of each unresolved bad rating. The latest is last."""
    referrals: dict[str, r.Referred] = {}
    """By their ids, the calls that wait for an approver."""

    @property
    def statuses(self) -> list[Status]:
        applies: dict[Status, bool] = {
            "needs_human": self.needs_human,
            "with_staff": self.held_by is not None,
            "failed": self.failure is not None,
            "rated_down": bool(self.complaints),
        }
        return [status for status in STATUSES if applies[status]]

    def model_at(self, index: int) -> str:
        """The `model_suffix` of the answer at an entry's index."""
        return next((model for first, model in reversed(self.models.items()) if first <= index), "")

    def set_model(self, index: int, model: str) -> None:
        if model != self.model_at(index):
            self.models[index] = model


class IndexedSession:
    """A chat, or the session of a delegated agent, as of the first `length` records of its log.

    Of a delegated agent's session, only the approvals and the tokens count.
    """

    def __init__(
        self, id: str, chat_id: str, owner: str, summary: Summary, words: Words, length: int = 0
    ) -> None:
        self.id, self.owner, self.summary, self.words = id, owner, summary, words
        self.chat_id = chat_id
        """The id of the chat at the top, which for a chat is its own."""
        self.length = self.stored_length = length
        """`stored_length` is the length that the index had when this was loaded."""
        self.figures = defaultdict[tuple[int, str], float](float)
        """By day and name, what the records after `stored_length` add to the overview."""

    @property
    def is_child(self) -> bool:
        return self.id != self.chat_id

    def take_in(self, encoded: Iterable[bytes]) -> None:
        """Fold the log's next records. Raises ValueError if one is unreadable."""
        for record in map(r.decode, encoded):
            self._follow_approvals_and_tokens(record)
            if not self.is_child:
                self._follow_turns(record)
                self._follow_people(record)
                self.words.add(searchable_text(record), self.length)
            self.length += 1

    def _follow_approvals_and_tokens(self, record: r.Record) -> None:
        """The usage in `ToolFinished` and `Finished` only repeats these tokens, or those of a child."""
        match record:
            case r.Referred():
                self.summary.referrals[record.call_id] = record
            case r.Reviewed():
                self.summary.referrals.pop(record.call_id, None)
            case r.Replied():
                model = model_suffix(record)
                self.summary.set_model(record.index, model)
                self._count(record.at, "calls" + model)
                self._count_usage(record.at, record.usage, model)
            case r.Posted():
                self.summary.set_model(record.index, "")
            case r.Noted() | r.Renamed():
                self._count_usage(record.at, record.usage)
            case r.Forked():  # All that came before is a copy, and was counted in the original.
                self.summary = Summary(self.summary.agent, models=self.summary.models)
                self.figures.clear()

    def _count_usage(self, at: float, usage: Usage, model: str = "") -> None:
        self._count(at, "inputTokens" + model, usage.input_tokens)
        self._count(at, "outputTokens" + model, usage.output_tokens)
        if usage.cost is None:
            self._count(at, "unpricedTokens" + model, usage.total_tokens)
        else:
            self._count(at, "cost" + model, usage.cost)

    def _follow_turns(self, record: r.Record) -> None:
        summary = self.summary
        match record:
            case r.Started() | r.Retried() | r.Notified():
                summary.turn_id, summary.failure = record.input.turn_id, None
                summary.awaits_token_since = None if isinstance(record, r.Notified) else record.at
                if isinstance(record, r.Started) and record.index == 0:
                    summary.agent = record.input.agent
            case r.Replied(first_chunk_at=first_chunk_at):
                if summary.awaits_token_since is not None and first_chunk_at is not None:
                    self._count(record.at, first_token_figure(first_chunk_at - summary.awaits_token_since))
                summary.awaits_token_since = None
            case r.Finished() if record.turn_id == summary.turn_id:
                summary.turn_id = None
                self._count(record.at, "turns")
                if record.status == "failed":
                    summary.failure = record.failure.message[:_REASON_CHARS] if record.failure else ""
                    self._count(record.at, "failures")

    def _follow_people(self, record: r.Record) -> None:
        summary = self.summary
        match record:
            case r.Started() | r.Joined():
                summary.is_unanswered = True
            case r.Replied() | r.Shown() if summary.held_by is None and searchable_text(record):
                summary.is_unanswered = False
            case r.Posted(input=post) if post.by:
                summary.is_unanswered = summary.is_owed_a_person = False
            case r.Noted() if (record.by, record.name) == (STAFF, HANDOFF):
                summary.needs_human, summary.is_owed_a_person = summary.held_by is None, True
                summary.handoff_reason = record.data["reason"]
            case r.Noted() if (record.by, record.name) == (STAFF, FEEDBACK):
                self._rate(record.index, record.data["rating"], record.data["comment"], day_of(record.at))
            case r.Noted() if (record.by, record.name) == (STAFF, RESOLVED):
                summary.failure, summary.complaints = None, {}
            case r.Held():
                summary.held_by, summary.needs_human = record.author, False
            case r.HandedBack():
                summary.held_by = None
                summary.needs_human = not record.by and (summary.is_unanswered or summary.is_owed_a_person)
                if not summary.needs_human:
                    summary.handoff_reason, summary.is_owed_a_person = None, False

    def _rate(self, index: int, rating: str | None, comment: str, day: int) -> None:
        """Only an answer's latest rating counts."""
        self.summary.complaints.pop(index, None)
        if rating == "down":
            self.summary.complaints[index] = comment[:_REASON_CHARS]
        model = self.summary.model_at(index)
        if earlier := self.summary.ratings.pop(index, None):
            earlier_rating, earlier_day = earlier
            self.figures[earlier_day, earlier_rating + model] -= 1
        if rating:
            self.summary.ratings[index] = rating, day
            self.figures[day, rating + model] += 1

    def _count(self, at: float, figure: str, amount: float = 1) -> None:
        if amount:
            self.figures[day_of(at), figure] += amount
