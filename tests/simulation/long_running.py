"""Plays a history that also has signals, background calls, changes of code, retries and undo."""

import time

from tests.simulation.histories import SERVERS
from tests.simulation.outside import Signal
from tests.simulation.releases import CHANGES, MEND, Release
from tests.simulation.waits import waits_of
from tests.simulation.world import World
from tierline import Caller, SessionBusyError, TierlineError
from tierline.core.errors import StoreError

QUIET_ROUNDS = 3  # For which a session's journal must stand still before anybody helps it.


class LongRunningWorld(World):
    first_release = Release(is_long_running=True)

    def __init__(self, *args):
        super().__init__(*args)
        self.earlier_releases = []
        self.jobs = {}  # By session: its agent, its user and its goal.
        self.overlooked = []  # The waits that stayed open, each with a signal that the mailbox had for it.
        self._progress = {}  # By identity: the length of its journal, and for how many rounds it has had that.

    def recover(self):
        if self.changes:
            self.deploy(self.release._replace(**MEND))
        return super().recover()

    def help_along(self):
        """Each wait gets its signal at last, and a program resumes what no hub is there to run."""
        super().help_along()
        server = self.servers[0]
        for found, identity, events in self.unfinished():
            length, rounds = self._progress.get(identity, (0, 0))
            rounds = rounds + 1 if length == len(events) else 0
            self._progress[identity] = (len(events), rounds)
            if rounds % QUIET_ROUNDS != QUIET_ROUNDS - 1:
                continue
            names = [wait.start.name for wait in waits_of(events) if not (wait.end or wait.start.until)]
            for name in names:
                self.signal(server, found, {"name": name, "key": None, "is_malformed": False, "hub": False})
            if not _is_run_by_a_hub(events) or found.status == "failed":
                server.do(self._session(server, found).resume())

    def unfinished(self):
        """The sessions that wait, or were left running, or have failed because of their code."""
        self.read_journals()
        for found in self.listing():
            if found.status in ("running", "waiting", "failed"):
                identity = self.identities[found.session]
                events = self.journals[identity]
                endings = [event for event in events if event.type == "run.finished"]
                if found.status != "failed" or endings[-1].cause == "code":
                    yield found, identity, events

    def restless(self):
        return super().restless() + [found.session for found, _, _ in self.unfinished()]

    def _session(self, server, found):
        return server.agents[found.agent].session(found.session)

    def do_signal(self, server, operation):
        if found := self.chosen(operation):
            self.read_journals()
            for number in range(operation["copies"]):
                self.signal(self.servers[(server.slot + number) % SERVERS], found, operation)

    def signal(self, server, found, operation):
        through_hub = operation["hub"] and hasattr(server.hub, "signal")
        identity = None if through_hub else self.identities[found.session]
        tenant = operation.get("tenant") if through_hub else found.tenant
        number = len(self.outside.signals) + 1
        signal = Signal(number, identity, tenant, operation["name"], operation["key"], operation["is_malformed"])
        self.outside.signals.append(signal)
        value = {"number": number, "cents": "many" if signal.is_malformed else 500}

        async def send():
            try:
                if through_hub:
                    await server.hub.signal(Caller("bank", ["signaller"], tenant), signal.name, value, key=signal.key)
                else:
                    await self._session(server, found).signal(signal.name, value, key=signal.key, by="bank")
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
        if found := self.chosen(operation):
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
        if found := self.chosen(operation):
            server.do(self._session(server, found).undo(run=operation["run"], by="manager"))


def _is_run_by_a_hub(events):
    """A fork does nothing until it is told to."""
    is_hosted = events[0].hosted or any(event.type == "resume.requested" for event in events)
    last_fork = max((event.seq for event in events if event.type == "session.forked"), default=0)
    return is_hosted and any(event.type == "run.started" for event in events[last_fork:])
