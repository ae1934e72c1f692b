"""Cron schedules. Temporal keeps the times; the goal stays in the store, in a session that never runs."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, cast

import msgspec
from temporalio import client as temporal
from temporalio.service import RPCError, RPCStatusCode

from tierline.channels.hub.hosted_session import HostedSession
from tierline.channels.temporal.client import NotHereError, TemporalEngine, tenant_priority
from tierline.channels.temporal.workflows import TASK_TIMEOUT, FiringWorkflow
from tierline.core.errors import UsageError
from tierline.core.events import EPOCH, InputReceived, SessionCreated
from tierline.core.json_values import digest
from tierline.core.store import Store
from tierline.core.tools import LEGAL_NAME
from tierline.orchestration.journal import verified_events
from tierline.orchestration.session_client import new_session_id

_CRON_HINT = "Write the times as in '0 9 * * MON-FRI', and the zone as in Europe/Zurich."

TEMPLATE_SESSION_PREFIX = "schedule-"  # Of the sessions that hold goals.


class ScheduleSummary(NamedTuple):
    name: str
    agent: str
    when: str
    goal: str
    tenant: str | None
    next: datetime | None
    paused: bool


class TemporalScheduleClient:
    def __init__(self, engine: TemporalEngine, store: Store) -> None:
        self.engine = engine
        self._store = store
        self._id_prefix = f"{engine.queue}:"

    async def add(
        self,
        name: str,
        cron: str,
        zone: str,
        agent: str,
        goal: InputReceived,
        user: str | None,
        tenant: str | None = None,
    ) -> None:
        id = self._id(name)
        template = HostedSession(self._store, f"{TEMPLATE_SESSION_PREFIX}{name}-{new_session_id()}")
        action = temporal.ScheduleActionStartWorkflow(
            FiringWorkflow.run,
            template.id,
            id=id,
            task_queue=self.engine.queue_of(agent),
            task_timeout=TASK_TIMEOUT,
            priority=tenant_priority(tenant),  # The session's workflow inherits it.
        )
        spec = temporal.ScheduleSpec(cron_expressions=[cron], time_zone_name=zone)
        # Paused until its goal is stored, so that a cron which is refused leaves nothing behind.
        state = temporal.ScheduleState(note=f"{cron} ({zone})", paused=True)
        with self.engine.errors():
            try:
                client = await self.engine.client()
                handle = await client.create_schedule(id, temporal.Schedule(action, spec, state=state))
            except temporal.ScheduleAlreadyRunningError:
                raise UsageError(f"There is already a schedule {name}. Remove it first.") from None
            except RPCError as error:
                if error.status is RPCStatusCode.INVALID_ARGUMENT:
                    raise UsageError(f"{error.message.rstrip('.')}. {_CRON_HINT}") from None
                raise
            try:
                await template.create(agent, user, hosted=False, tenant=tenant)
                await template.post_message(goal, user or "user")
            except BaseException:
                await handle.delete()
                raise
            await handle.unpause(note=state.note)

    async def all(self) -> list[ScheduleSummary]:
        found = []
        with self.engine.errors():
            client = await self.engine.client()
            async for entry in await client.list_schedules():
                if entry.id.startswith(self._id_prefix):
                    with suppress(UsageError):  # The list is a moment behind.
                        found.append(await self.describe(entry.id.removeprefix(self._id_prefix)))
        return sorted(found)

    async def describe(self, name: str) -> ScheduleSummary:
        described = await self._fetch_description(name)
        action = cast(temporal.ScheduleActionStartWorkflow, described.schedule.action)
        (template,) = await described.data_converter.decode(action.args, [str])
        summary = await self._store.summary(template)
        agent = summary.agent if summary else ""
        goal = summary.goal if summary else "(not in this store)"
        tenant = summary.tenant if summary else None
        state = described.schedule.state
        times = [] if state.paused else described.info.next_action_times
        return ScheduleSummary(name, agent, state.note or "", goal, tenant, min(times, default=None), state.paused)

    async def fire(self, name: str) -> None:
        if (
            await self._fetch_description(name)
        ).info.running_actions:  # Temporal would skip this firing, without a word.
            raise UsageError(f"The last turn of {name} still runs, or waits for a worker. Try again when it has ended.")
        with self.engine.errors():
            await (await self.engine.client()).get_schedule_handle(self._id(name)).trigger()

    async def remove(self, name: str) -> None:
        await self._fetch_description(name)
        with self.engine.errors():
            await (await self.engine.client()).get_schedule_handle(self._id(name)).delete()

    async def _fetch_description(self, name: str) -> temporal.ScheduleDescription:
        with self.engine.errors():
            try:
                return await (await self.engine.client()).get_schedule_handle(self._id(name)).describe()
            except RPCError as error:
                if error.status is RPCStatusCode.NOT_FOUND:
                    raise UsageError(f"There is no schedule {name}. `tierline schedule list` shows them.") from None
                raise

    def _id(self, name: str) -> str:
        if not LEGAL_NAME.fullmatch(name):
            raise UsageError(
                f"A schedule's name is a letter, then up to 63 letters, digits, _ and -: not {name!r:.80}."
            )
        return self._id_prefix + name


async def create_scheduled_session(store: Store, template: str, firing: str) -> str:
    """Give one firing its session, and return that. To do so again changes nothing."""
    match list(verified_events(await store.read(template)))[:2]:
        # Only what `add` made, or whoever reaches Temporal could have any session's goal run again.
        case [SessionCreated() as created, InputReceived() as goal] if _is_template(created):
            # With a part that nobody can foresee, or a user could create the session first and be given the goal.
            session = HostedSession(store, f"{firing.partition(':')[2]}-{digest((created.nonce, firing))[:8]}")
            await session.create(created.agent, created.owner, tenant=created.tenant)
            await session.post_message(msgspec.structs.replace(goal, seq=0, at=EPOCH, key=digest(firing)), goal.actor)
            return session.id
    raise NotHereError("It holds a schedule's goal, and is not in this store. If it was pruned, add the schedule anew.")


def _is_template(created: SessionCreated) -> bool:
    return not created.hosted and created.session.startswith(TEMPLATE_SESSION_PREFIX)
