"""The settings of turns: their limits, recovery and hooks."""

from typing import Literal

from pydantic import (
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hal_engine.config.plans import CountLimit, RateLimit
from hal_engine.config.section import Section
from hal_engine.core.hooks import Hooks

_TOOL_SECONDS = 30


class ContextSettings(Section):
    """How much of a session's history is sent to the model."""

    max_messages: PositiveInt = 200
    max_tokens: PositiveInt | None = None
    max_content_chars: PositiveInt | None = None


class BudgetSettings(Section):
    """How many tokens or US dollars a turn, a user and a tenant may spend. Each may be a function."""

    tokens_per_turn: CountLimit | None = None
    tokens_per_user_per_day: CountLimit | None = None
    tokens_per_tenant_per_day: CountLimit | None = None
    tokens_per_tenant_per_month: CountLimit | None = None
    cost_per_user_per_day: RateLimit | None = None
    cost_per_tenant_per_month: RateLimit | None = None

    @property
    def counts_cost(self) -> bool:
        return bool(self.cost_per_user_per_day or self.cost_per_tenant_per_month)


class OrchestratorSettings(Section):
    """How turns run, and the limits on their messages, tools and time."""

    max_message_chars: PositiveInt = 100_000
    max_context_bytes: PositiveInt = 64_000
    max_client_tools: NonNegativeInt = 64
    max_attachments: NonNegativeInt = 10
    max_attachment_bytes: PositiveInt = 5_000_000
    max_tool_rounds: NonNegativeInt = 5
    max_tool_calls: PositiveInt = 100
    max_tool_result_chars: PositiveInt = 30_000
    max_tool_file_bytes: PositiveInt = 25_000_000
    tool_timeout_seconds: NonNegativeFloat = _TOOL_SECONDS
    """With 0, a tool has no deadline."""
    tool_retries: dict[str, NonNegativeInt] = {}
    turn_timeout_seconds: PositiveFloat | None = None
    wait_timeout_seconds: PositiveFloat = 86_400
    max_delegation_depth: PositiveInt = 2
    max_children: PositiveInt = 8
    max_continuations: NonNegativeInt = 0
    if_busy: Literal["queue", "reject", "interject", "replace"] = "queue"
    max_queued: NonNegativeInt = 32
    lease_seconds: PositiveFloat = 15
    recovery: Literal["resume", "fail"] = "resume"
    max_recoveries: NonNegativeInt = 3
    shutdown_grace_seconds: NonNegativeFloat = 20
    retention_days: PositiveFloat | None = None
    delta_window_seconds: NonNegativeFloat = 0.05
    poll_seconds: PositiveFloat = 0.5
    max_threads_per_user: PositiveInt = 64
    max_open_bytes_per_user: PositiveInt = 100_000_000
    max_stored_bytes_per_user: PositiveInt | None = 5_000_000_000
    context: ContextSettings = ContextSettings()
    budget: BudgetSettings = BudgetSettings()
    hooks: InstanceOf[Hooks] = Hooks()
    store_rewritten_input: bool | None = None
    """With None, `transport.compatibility` decides."""

    @property
    def hook_seconds(self) -> float:
        """How long a hook or a check may take. They have a deadline even where tools have none."""
        return self.tool_timeout_seconds or _TOOL_SECONDS
