"""Compares what people did and were told with the store's logs, the side effects and the webhooks."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

import msgspec
from aiohttp import web
from msgspec.structs import replace
from standardwebhooks import Webhook

from hal_engine.core import records as r
from hal_engine.core.entries import call_id, layout
from hal_engine.plugins.schedules.state import ScheduleState
from tests.faults.people import TENANTS, verdict_on

SECRET = "whsec_bWFrZSB5b3VyIG93biB3aXRoIG9wZW5zc2wgcmFuZCE="


class Receiver:
    """Takes each tenant's webhooks at a path of its own, and refuses the first attempt of a few."""

    def __init__(self):
        self.ids = defaultdict(set)
        """The `webhook-id`s under which each event came. A repeat must have the id of the first attempt."""
        self.misdirected, self.deliveries, self._attempted = [], 0, set()

    async def __call__(self, request):
        event, id = (
            Webhook(SECRET).verify(await request.read(), request.headers),
            request.headers["webhook-id"],
        )
        data = event["data"]
        if request.path != f"/{data['user']['tenant']}":
            self.misdirected.append(event)
        is_new = id not in self._attempted
        self._attempted.add(id)
        if is_new and len(self._attempted) % 500 == 1:
            return web.Response(status=503)
        self.deliveries += 1
        subject = data.get("turnId") or data.get("toolCallId") or data["reason"]
        self.ids[data["sessionId"], event["type"], subject].add(id)
        return web.Response(status=204)


class Audit:
    def __init__(self, run, store, folder):
        self._run, self._store, self._folder = run, store, folder
        self._effects, self._events = Counter(), set()

    async def check(self, customers):
        run = self._run
        scheduled = await asyncio.gather(*map(self._stop_schedule, TENANTS))
        for order, tenant in map(str.split, self._lines("effects")):
            self._effects[order] += 1
            run.expect(order.startswith(tenant), "wrong tenant", f"{order} was carried out as {tenant}")
        run.counts["side effects"] = self._effects.total()
        for customer in customers:
            for chat in customer.chats:
                await self._check_chat(chat)
        for schedule in scheduled:
            await self._check_schedule(schedule)
        run.expect(not self._effects, "doubled", f"No call accounts for {self._effects}")
        for line in self._lines("objections"):
            run.expect(False, "wrong", f"A strict model would refuse a history: {line}")
        for line in self._lines("mixed"):
            run.expect(False, "wrong tenant", f"A model was sent both tenants' orders: {line}")

    async def check_webhooks(self, receiver):
        with suppress(TimeoutError):
            async with asyncio.timeout(self._run.patience):
                while not self._events <= receiver.ids.keys():  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        for event in self._events:
            self._run.expect_once(len(receiver.ids.get(event, ())), f"The webhook {event}")
        self._run.expect(not receiver.misdirected, "wrong tenant", f"Webhooks: {receiver.misdirected[:3]}")
        self._run.counts["webhooks"] = len(self._events)
        self._run.counts["webhooks repeated"] = receiver.deliveries - len(receiver.ids)

    def _lines(self, name):
        return (self._folder / name).read_text().splitlines() if (self._folder / name).exists() else []

    async def _records(self, id):
        return [*map(r.decode, (await self._store.read(id, 0, 1_000_000)).records)]

    async def _stop_schedule(self, tenant):
        """Pauses it, and returns its state once its chat is at rest. A firing may have been on its way."""
        token = f"ops.{tenant}"
        [listed] = (await self._run.request(token, "GET", "/schedules")).json()["schedules"]
        await self._run.request(token, "POST", f"/schedules/{listed['id']}/pause")
        before = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._run.patience):
                while True:
                    heads = await self._store.find("schedule", None, None, 10)
                    head = max((h for h in heads if tenant in h.owner), key=lambda h: h.entry_count)
                    [data] = (await self._store.read(head.id, head.length - 1, 1)).records
                    schedule = msgspec.json.decode(data, type=ScheduleState)
                    records = await self._records(schedule.session_id)
                    ended = len(only(r.Finished, records))
                    if records == before and ended == len(only(r.Started, records)) >= schedule.firings:
                        break
                    before = records
                    await asyncio.sleep(1)
        return schedule

    async def _check_schedule(self, schedule):
        run, records = self._run, await self._records(schedule.session_id)
        firings = Counter(started.input.id for started in only(r.Started, records))
        run.counts["firings"] += firings.total()
        run.expect(len(firings) >= schedule.firings > 0, "lost", f"{len(firings)} firings of {schedule}")
        # A firing is counted after it is sent, so the one that was due at the pause may not be.
        counted = firings.total() - (replace(schedule, paused=False).message_id in firings)
        run.expect(counted <= schedule.firings, "doubled", f"{counted} firings of {schedule}")
        await self._check_log(schedule.session_id, records, dict.fromkeys(firings, "done"))

    async def _check_chat(self, chat):
        run, records = self._run, await self._records(chat.id)
        stored = Counter(started.input.content for started in only(r.Started, records))
        for text in chat.sent:
            run.expect_once(stored[text], f"The message {text}")
        run.expect(list(stored) == chat.sent, "wrong", f"{chat.id} has other messages: {list(stored)}")
        posts = Counter(post.input.content for post in only(r.Posted, records))
        for text in chat.posts:
            run.expect_once(posts[text], f"The post {text}")
        for id, status in chat.endings.items():
            expected = "failed" if f"{id} charge fail" in chat.sent else "done"
            # The model's one failure is gone if its replica was killed before that was stored.
            run.expect(status in (expected, "done"), "wrong", f"{id} ended {status}")
        answered = {reply.turn_id for reply in only(r.Replied, records)}
        for started in only(r.Started, records):
            is_held = started.input.id in chat.held
            run.expect((started.input.turn_id in answered) != is_held, "wrong", f"Who answered {started}?")
        notices = [notified.input.id for notified in only(r.Notified, records)]
        verdicts = Counter(reviewed.call_id for reviewed in only(r.Reviewed, records))
        for referred in only(r.Referred, records):
            run.expect_once(verdicts[referred.call_id], f"The verdict on {referred.arguments}")
            run.expect_once(notices.count(referred.notice.id), f"The outcome of {referred.arguments}")
        self._events |= {(chat.id, "handoff.requested", text.split()[2][:-1]) for text in chat.posts}
        run.counts.update(
            {"retries": len(only(r.Retried, records)), "verdicts": len(verdicts), "staff posts": len(posts)}
        )
        await self._check_log(chat.id, records, chat.endings | dict.fromkeys(notices, "done"))

    async def _check_log(self, id, records, told):
        """Each message has one ending, which is the one that was `told`."""
        run, endings = self._run, defaultdict(list)
        for finished in only(r.Finished, records):
            self._events.add((id, "turn.ended", finished.turn_id))
            for message_id in finished.message_ids:
                endings[message_id].append(finished.status)
        for message_id, status in told.items():
            run.expect_once(len(endings[message_id]), f"The ending of {message_id}")
            run.expect(set(endings[message_id]) <= {status}, "wrong", f"{message_id} was not {status}")
        run.counts["turns"] += len(only(r.Finished, records))
        claims = {claimed.number for claimed in only(r.Claimed, records)}
        run.counts["turns recovered"] += len(claims) - len(only(r.Released, records))
        await self._check_calls(id, records)

    async def _check_calls(self, id, records):
        run = self._run
        results = {finished.call_id: finished for finished in only(r.ToolFinished, records)}
        for id_of_call, call in calls_in(records):
            order, result = call.arguments.get("order"), results.get(id_of_call)
            if call.name in ("refund", "payout"):
                self._events.add((id, "approval.requested", id_of_call))
            if call.name == "payout" and verdict_on(order) == "deny":
                run.expect(not self._effects.pop(order, 0), "wrong", f"{order} was denied, but paid")
            elif result is None or result.status not in ("done", "interrupted"):
                run.expect(False, "lost", f"{call} ended as {result}")
            elif call.name in ("charge", "refund", "payout"):
                run.counts["unknown outcomes"] += result.status == "interrupted"
                if (count := self._effects.pop(order, 0)) or result.status == "done":
                    run.expect_once(count, f"The side effect of {order}")
            elif call.name == "show":
                run.counts["browser calls"] += 1
                run.expect(result.data == {"shown": order}, "lost", f"The browser's result for {order}")
            elif call.name == "delegate":
                await self._check_calls(result.child.session_id, await self._records(result.child.session_id))


def calls_in(records):
    for reply in only(r.Replied, records):
        yield from ((call_id(reply.turn_id, index), call) for index, call in layout(reply)[1])


def only(kind, records):
    return [record for record in records if isinstance(record, kind)]
