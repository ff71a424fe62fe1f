"""Sets up the webhooks plugin."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from hal_engine.core import records as r
from hal_engine.core.state import State
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.webhooks.deliveries import KIND, Message, outbox_item
from hal_engine.plugins.webhooks.events import events_in
from hal_engine.plugins.webhooks.sender import Sender
from hal_engine.plugins.webhooks.settings import WebhookSettings

if TYPE_CHECKING:
    from hal_engine.orchestrator.storage.log import SessionLog


def setup(endpoints: Sequence[WebhookSettings], host: Host) -> Plugin:
    by_label = {endpoint.label: endpoint for endpoint in endpoints}

    def emit(log: "SessionLog", state: State, records: Sequence[r.Record]) -> Iterator[r.Emitted]:
        assert log.owner is not None
        for event in events_in(log.id, log.owner, state, records):
            owner = User.from_owner(log.owner)
            for label, endpoint in by_label.items():
                if endpoint.wants(event["type"], owner):
                    yield outbox_item(Message(label, event), state.updated_at)

    host.kernel.storage.emitters.append(emit)
    sender = Sender(endpoints, host)
    return Plugin("webhooks", lifespan=sender.running, on_due={KIND: sender.on_due})
