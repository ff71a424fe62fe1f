"""Attempts each delivery that falls due, and decides when to try again and when to give up.

An attempt begins with a conditional append that moves the delivery's due time past the attempt's end. That is
its claim: of several replicas only one succeeds, and if that one dies, the delivery falls due again.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from hal_engine.core.errors import HalError
from hal_engine.diagnostics import logger
from hal_engine.host import Host
from hal_engine.plugins.webhooks.deliveries import KIND, Deliveries, Delivery, Progress
from hal_engine.plugins.webhooks.endpoint import Endpoint, Failure
from hal_engine.plugins.webhooks.settings import WebhookSettings
from hal_engine.tasks import BackgroundTasks

_MINUTE, _HOUR, _DAY = 60, 3_600, 86_400

RETRY_SECONDS = (
    5,
    30,
    2 * _MINUTE,
    10 * _MINUTE,
    30 * _MINUTE,
    _HOUR,
    2 * _HOUR,
    4 * _HOUR,
    6 * _HOUR,
    10 * _HOUR,
)
"""The wait after each failed attempt. Each is up to a fifth longer, so that a backlog spreads out."""
FAILED_DAYS = 7
"""How long a delivery is kept after its last attempt has failed."""
MAX_REQUESTS = 16
"""How many requests one process has open to one endpoint."""
MAX_WAITING = 500
"""How many more deliveries may wait for those. Any other is put off as if its attempt had failed."""

_CLAIM_MARGIN_SECONDS = 30
"""A claim outlasts its request by this much, which covers slow appends and clocks that differ."""
_SHUTDOWN_SECONDS = 1


class _Lane:
    """One endpoint's deliveries in this process. Each endpoint has its own, so a slow one delays no other."""

    def __init__(self, settings: WebhookSettings) -> None:
        self.endpoint = Endpoint(settings)
        self.slots = asyncio.Semaphore(MAX_REQUESTS)
        self.ids: set[str] = set()
        """The deliveries that are being sent, or that wait for a slot."""


class Sender:
    def __init__(self, endpoints: Sequence[WebhookSettings], host: Host) -> None:
        self._endpoints, self._now = endpoints, host.now
        self._deliveries, self._background = Deliveries(host.logs(KIND)), BackgroundTasks()
        self._lanes: dict[str, _Lane] = {}
        self._grace = min(host.kernel.settings.orchestrator.shutdown_grace_seconds, _SHUTDOWN_SECONDS)
        self._counter = partial(host.kernel.counter, "hal_webhook_attempts", "Attempts to deliver a webhook.")
        for endpoint in endpoints:
            for outcome in "delivered", "will_retry", "gave_up":
                self._counter(endpoint=endpoint.label, outcome=outcome)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the end, open requests get a moment to finish. Any that do not are repeated later."""
        lanes = self._lanes = {settings.label: _Lane(settings) for settings in self._endpoints}
        try:
            async with self._background.running():
                yield
                if tasks := self._background.tasks:
                    await asyncio.wait(tasks, timeout=self._grace)
        finally:
            for lane in lanes.values():
                await lane.endpoint.aclose()

    async def on_due(self, id: str) -> None:
        """Start an attempt in the background. The sweeper calls this, so it waits for no endpoint."""
        delivery = await self._deliveries.read(id)
        if delivery is None or delivery.due_at > self._now():
            return
        lane = self._lanes.get(delivery.message.endpoint)
        if delivery.progress.has_failed:
            await self._deliveries.delete(delivery)
        elif lane is None:  # During a deploy, another replica may have it, so this does not give up at once.
            await self._put_off(delivery, "the endpoint is not in the settings")
        elif not lane.endpoint.settings.wants(delivery.message.event["type"], delivery.owner):
            await self._put_off(delivery, "the endpoint's events or audience no longer include it")
        elif id in lane.ids:
            return
        elif len(lane.ids) >= MAX_REQUESTS + MAX_WAITING:
            await self._put_off(delivery, "too many deliveries wait for the endpoint")
        else:
            lane.ids.add(id)
            has_claimed = asyncio.Event()
            attempt = self._background.start(self._attempt(lane, delivery, has_claimed))
            attempt.add_done_callback(lambda _: lane.ids.discard(id))
            if len(lane.ids) <= MAX_REQUESTS:
                # The sweeper sets a log aside for a while if it is unchanged, which would delay a retry.
                await has_claimed.wait()

    async def _attempt(self, lane: _Lane, delivery: Delivery, has_claimed: asyncio.Event) -> None:
        async with lane.slots:
            with suppress(HalError):  # The store is down. The delivery falls due again.
                until = self._now() + lane.endpoint.settings.timeout_seconds + _CLAIM_MARGIN_SECONDS
                try:
                    claimed = await self._deliveries.update(delivery, _next_attempt(delivery), until)
                finally:
                    has_claimed.set()
                if claimed is None:
                    return
                if failure := await lane.endpoint.send(claimed.id, claimed.message.event):
                    await self._record_failure(claimed, claimed.progress.attempts, failure)
                else:
                    self._counter(endpoint=claimed.message.endpoint, outcome="delivered")()
                    await self._deliveries.delete(claimed)

    async def _put_off(self, delivery: Delivery, cause: str) -> None:
        """Use up an attempt without a request, so that every delivery comes to an end."""
        await self._record_failure(delivery, delivery.progress.attempts + 1, Failure(cause))

    async def _record_failure(self, delivery: Delivery, attempts: int, failure: Failure) -> None:
        gives_up = failure.is_final or attempts > len(RETRY_SECONDS)
        if gives_up:
            wait: float = FAILED_DAYS * _DAY
        else:
            wait = max(RETRY_SECONDS[attempts - 1] * random.uniform(1, 1.2), failure.retry_after)
        progress = Progress(attempts, failure.cause, has_failed=gives_up)
        if not await self._deliveries.update(delivery, progress, self._now() + wait):
            return
        message = delivery.message
        self._counter(endpoint=message.endpoint, outcome="gave_up" if gives_up else "will_retry")()
        what = f"The webhook {delivery.id} ({message.event['type']}) to {message.endpoint}"
        if gives_up:
            remedy = f"For {FAILED_DAYS} days, `hal webhooks retry {delivery.id}` sends it again"
            logger.error("%s was given up at attempt %d: %s. %s.", what, attempts, failure.cause, remedy)
        elif attempts == 1:
            logger.warning("%s failed, and will be tried again: %s.", what, failure.cause)


def _next_attempt(delivery: Delivery) -> Progress:
    return replace(delivery.progress, attempts=delivery.progress.attempts + 1)
