"""Plays a history that also has signals, background calls, changes of code, retries and undo."""

import json
import time
from collections import Counter

from tests.simulation.histories import SERVERS
from tests.simulation.outside import Signal
from tests.simulation.releases import CHANGES, MEND, Release
from tests.simulation.waits import waits_of
from tests.simulation.world import World, owner_of
from tierline import Caller, SessionBusyError, TierlineError
from tierline.core.errors import StoreError

MAX_TRIES = 3  # To resume a session that has failed because of its code, once that is mended.


class LongRunningWorld(World):
    def __init__(self, *args):
        super().__init__(*args)
        self.earlier_releases = []
        self.jobs = {}  # By session: its agent, its user and its goal.
        self._mended_at = Counter()  # By session: the length that its journal had then.

    def first_release(self, seed):
        return Release(is_long_running=True, takes_notes=seed % 3 == 0)

    def recover(self):
        if self.changes:
            self.deploy(self.release._replace(**MEND))
            self.scheduler.run(1)
        self.read_journals()
        self._mended_at.update({id: len(self.journals[identity]) for id, identity in self.identities.items()})
        return super().recover()

    def help_along(self):
        """A wait gets a signal at last, unless the mailbox has one. A program resumes what no hub is there to run."""
        super().help_along()
        server = self.servers[0]
        held = {lease.session for lease in self.store.holders}
        kept = {(signal.tenant, signal.name) for signal in self.signals_in_mailbox()}
        for found, events in self.unfinished():
            if found.session in held or found.questions:
                continue
            for wait in waits_of(events):
                if not (wait.end or wait.start.until or (found.tenant, wait.start.name) in kept):
                    self.signal(
                        server, found, {"name": wait.start.name, "key": None, "is_malformed": False, "to": "id"}
                    )
            if not _is_run_by_a_hub(events):
                wake_at = getattr(events[-1], "wake_at", None)
                if wake_at and (left := wake_at.timestamp() - time.time()) > 20:
                    self.scheduler.set_clock(self.scheduler.clock_error + left)
                server.do(self._session(server, found).resume())

    def signals_in_mailbox(self):
        payloads = [stored.payload for stored in self.store.complete(self.store.real.signals.entries())]
        return [self.outside.signals[json.loads(one)["value"]["number"] - 1] for one in payloads if one]

    def unfinished(self):
        """The sessions that wait, or were left running, or have failed because of their code and may yet go on."""
        self.read_journals()
        for found in self.listing():
            if found.status in ("running", "waiting", "failed"):
                events = self.journals[self.identities[found.session]]
                tries = sum(event.type == "run.started" for event in events[self._mended_at[found.session] :])
                if found.status != "failed" or (has_failed_by_code(events) and tries < MAX_TRIES):
                    yield found, events

    def restless(self):
        return super().restless() + [found.session for found, _ in self.unfinished()]

    def _session(self, server, found):
        return server.agents[found.agent].session(found.session)

    def do_signal(self, server, operation):
        if found := self.chosen(operation):
            self.read_journals()
            for number in range(operation["copies"]):
                self.signal(self.servers[(server.slot + number) % SERVERS], found, operation)

    def signal(self, server, found, operation):
        identity = None if operation["to"] == "any" else self.identities[found.session]
        tenant = found.tenant if operation["to"] == "id" else operation.get("tenant")
        caller = Caller("bank", ["signaller"], tenant)
        number = len(self.outside.signals) + 1
        signal = Signal(number, identity, tenant, operation["name"], operation["key"], operation["is_malformed"])
        self.outside.signals.append(signal)
        value = {"number": number, "cents": "many" if signal.is_malformed else 500}

        async def send():
            try:
                if operation["to"] == "id":
                    await self._session(server, found).signal(signal.name, value, key=signal.key, by="bank")
                else:
                    await server.hub.signal(
                        caller, signal.name, value, key=signal.key, session=identity and found.session
                    )
            except (SessionBusyError, StoreError):
                return
            except TierlineError:
                signal.is_refused = server.process.alive
                return
            signal.acknowledged_at = time.time() if server.process.alive else None

        server.do(send())

    def do_chat(self, server, operation):
        """A message that asks for nothing, such as "Any news?"."""
        if found := self.chosen(operation):
            message = {"session": found.session, "agent": found.agent, "plan": [], "broken_streams": 0}
            if operation["hub"]:
                self.do_send(server, message | {"op": "send"})
            else:
                self.do_run(server, message | {"op": "run"})

    def do_change_code(self, server, operation):
        if operation["change"] != "rollback":
            self.earlier_releases.append(self.release)
            self.deploy(self.release._replace(**CHANGES[operation["change"]]))
        elif self.earlier_releases:
            self.deploy(self.earlier_releases.pop())

    def do_retry(self, server, operation):
        if (found := self.chosen(operation)) and operation["hub"]:
            server.do(server.hub.resume(owner_of(found), found.session, retry_failed=True))
        elif found:
            server.do(self._session(server, found).resume(retry_failed=True))

    def do_job(self, server, operation):
        session = f"job{len(self.jobs) + 1}"
        caller, text, _ = self._message(operation | {"session": session})
        self.jobs[session] = (operation["agent"], caller, text)
        self._run_job(server, session, retry_failed=False)

    def do_job_again(self, server, operation):
        if self.jobs:
            session = list(self.jobs)[operation["which"] % len(self.jobs)]
            self._run_job(server, session, retry_failed=operation["hub"])

    def _run_job(self, server, session, *, retry_failed):
        agent, caller, text = self.jobs[session]
        job = server.agents[agent].session(session)
        server.do(job.run_or_resume(text, user=caller.name, tenant=caller.tenant, retry_failed=retry_failed))

    def do_undo(self, server, operation):
        if (found := self.chosen(operation)) and operation["hub"]:
            server.do(server.hub.undo(Caller("manager", ["admin"], found.tenant), found.session, run=operation["run"]))
        elif found:
            server.do(self._session(server, found).undo(run=operation["run"], by="manager"))


def _is_run_by_a_hub(events):
    """A fork does nothing until it is told to."""
    is_hosted = events[0].hosted or any(event.type == "resume.requested" for event in events)
    last_fork = max((event.seq for event in events if event.type == "session.forked"), default=0)
    return is_hosted and any(event.type == "run.started" for event in events[last_fork:])


def has_failed_by_code(events):
    last = next((event for event in reversed(events) if event.type in ("run.started", "run.finished")), None)
    return getattr(last, "cause", None) == "code"
