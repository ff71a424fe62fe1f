"""What all the runners of one engine share."""

from dataclasses import dataclass, field, replace
from functools import reduce

from msgspec import structs

from hal_engine.audience import visible_to
from hal_engine.config.orchestrator import OrchestratorSettings
from hal_engine.core.attachments import AttachmentReader
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.redaction import Redactor
from hal_engine.core.state import State
from hal_engine.core.steps import Limits
from hal_engine.core.text import fix_surrogates
from hal_engine.core.tool import DELEGATE
from hal_engine.core.user import User
from hal_engine.diagnostics import Subject
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.credentials import Credentials
from hal_engine.orchestrator.storage.budget import Budget
from hal_engine.orchestrator.storage.permissions import Permissions


@dataclass(slots=True)
class Runtime:
    agents: dict[str, Agent]
    """The agents by name. They are added after the plugins are set up, since those need the runtime."""
    settings: OrchestratorSettings
    limits: Limits
    budget: Budget | None
    host_state: object
    redactor: Redactor | None
    credentials: Credentials
    permissions: Permissions
    log_error_text: bool = False
    guests_may_attach: bool = False
    stores_rewritten_input: bool = False
    attachments: AttachmentReader = field(init=False)
    """The attachments plugin, which is always on, sets this."""

    def add_agent(self, name: str, agent: Agent) -> None:
        self.agents[name] = agent
        hooks = agent.hooks
        screens = (
            self.limits.screens_input
            or hooks.before_turn
            or hooks.before_user_input
            or hooks.after_user_input
        )
        self.limits = structs.replace(self.limits, agents=frozenset(self.agents), screens_input=bool(screens))

    async def agents_for(self, user: User) -> dict[str, Agent]:
        """The agents that exist for this user, by name."""
        return dict(await visible_to(user, self.agents.items(), lambda named: named[1].audience))

    def subject(self, owner: str | None = None, session_id: str | None = None) -> Subject:
        """What the log and the threads need to know about a piece of this engine's work."""
        return Subject(
            owner=owner,
            session_id=session_id,
            turn_id=None,
            tool=None,
            error_text=self.redacted if self.log_error_text else None,
            max_threads=self.settings.max_threads_per_user,
        )

    def redacted(self, text: str) -> str:
        """Redact a text before it becomes a label, since a secret that has been cut is not recognised."""
        return self.redactor.hide_or_withhold(fix_surrogates(text)) if self.redactor else fix_surrogates(text)

    def agent_of(self, state: State) -> Agent:
        """A session's agent. If it has been removed from the settings, it and its children have no tools."""

        def named(name: str) -> Agent:
            return self.agents.get(name or DEFAULT_AGENT) or replace(
                self.agents[DEFAULT_AGENT], allow_lists=((),)
            )

        agent = named(state.agent)
        if state.parent:
            agent = reduce(Agent.under, map(named, state.parent.agents), agent)
            if len(state.parent.agents) >= self.settings.max_delegation_depth:
                agent = replace(
                    agent, plugins=[plugin for plugin in agent.plugins if plugin.name != DELEGATE]
                )
        return agent
