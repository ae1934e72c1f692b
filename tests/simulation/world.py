"""Plays a history: servers that run agents, people who command them, and the faults that befall both."""

import itertools
import random
import time
from contextlib import suppress
from functools import partial

from tests.simulation.application import build_agents, goal
from tests.simulation.histories import SERVERS, walk
from tests.simulation.outside import Answer, Outside
from tests.simulation.releases import Release
from tests.simulation.scheduler import Scheduler
from tests.simulation.store import SharedStore, SimulatedConnection
from tierline import Caller, Hub, SessionBusyError, TierlineError
from tierline.core.errors import StoreError
from tierline.core.records import erasure_event, to_event
from tierline.orchestration.admin.retention import FINISHED_STATUSES, UNFINISHED_STATUSES, erase_session, prune_sessions
from tierline.orchestration.journal import read_state

RESTART_SECONDS = 0.2
LEASE_SECONDS = 6.0
DRAIN_SECONDS = 0.3


def owner_of(found):
    return Caller(found.owner or "nobody", tenant=found.tenant)


class Server:
    def __init__(self, world, slot):
        self.process = world.scheduler.start(f"process {len(world.scheduler.processes)}")
        self.process.outside = world.outside
        self.store = SimulatedConnection(world.store, self.process, partial(world.kill, self))
        self.agents = {
            one.name: one for one in build_agents(self.process, self.store, world.release, world.has_tenants)
        }
        notify = partial(world.outside.notify, self.process, world.chance) if world.has_tenants else None
        self.hub = Hub(list(self.agents.values()), drain=DRAIN_SECONDS, on_question=notify)
        self.slot = slot
        self.tasks = []
        self.do(self.hub.__aenter__())

    def do(self, work):
        """As a request's handler would. A refusal is an ordinary answer, and any other exception is a violation."""

        async def handle():
            with suppress(TierlineError):
                await work

        def report(task):
            work.close()
            if not task.cancelled() and (error := task.exception()):
                self.process.loop.call_exception_handler({"message": "A command raised", "exception": error})

        self.tasks.append(task := self.process.loop.create_task(handle()))
        task.add_done_callback(report)


class World:
    def __init__(self, seed, history, real_store, store_loop, clock):
        self.chance = random.Random(seed)
        self.errors = []
        self.scheduler = Scheduler(self.chance, clock, self.on_error)
        self.store = SharedStore(real_store, store_loop, self.scheduler, self.chance)
        self.steps = [found for operation in history for found in walk(operation.get("plan", ()))]
        writes = [step for step, _ in self.steps if step["do"] == "write"]
        fates = {(step["ref"], False): step["fates"] for step in writes}
        fates |= {(step["ref"], True): step.get("refund_fates", ()) for step in writes}
        self.outside = Outside(self.scheduler, fates)
        self.has_tenants = "tenant" in history[0]
        self.operations = {operation["op"] for operation in history}
        self.release = self.first_release(seed)
        self.changes = {operation.get("change") for operation in history} - {None}
        self.journals = {}  # By identity, as last read. Those of pruned sessions stay.
        self.identities = {}  # By id: that of the latest session to have it.
        self.pruned = set()  # Their ids, and their identities.
        self.removed = set()
        self._numbers = itertools.count(1)
        self._last_answered = None
        self.servers = [Server(self, slot) for slot in range(SERVERS)]

    def first_release(self, seed):
        return Release()

    def on_error(self, process, context):
        if "never retrieved" in context["message"] and isinstance(context["exception"], StoreError):
            return  # A workflow's own task that nobody awaited, after a failed append.
        self.errors.append((f"{context['message']}: {context.get('exception')!r}", context.get("exception")))

    def play(self, history):
        for operation in history:
            getattr(self, f"do_{operation['op']}")(self.servers[operation["server"]], operation)
            self.scheduler.run(operation["pause"])

    def recover(self):
        """The faults end, and people answer whatever is asked, until no session has anything to do."""
        for server in self.servers:
            server.store.fault = server.store.mailbox_fault = server.store.on_question = None
        for _ in range(150):
            self.scheduler.run(1)
            unnotified = self.unnotified()  # People do not answer what they have not heard of.
            for state, question in self.questions():
                if (state.session, question.id) in unnotified:
                    continue
                verdict = "approve" if self.chance.random() < 0.8 else "deny"
                self.servers[0].do(self.answer(self.servers[0], state, question, verdict, through_hub=True))
            self.help_along()
            if not (self.restless() or self.outside.in_flight):
                return True
        return False

    def help_along(self):
        """A sleep that began while the clock was fast ends by that clock."""
        for found in self.listing():
            is_asleep = found.status == "waiting" and found.due and found.due > found.updated
            if is_asleep and (left := found.due.timestamp() - time.time()) > 20:
                self.scheduler.set_clock(self.scheduler.clock_error + left)

    def restless(self):
        held = [lease.session for lease in self.store.holders]
        return held + [found.session for found in self.listing() if found.questions or found.due]

    def close(self):
        for server in self.servers:
            self.store.end_leases(server.store)
        for lease in list(self.store.holders):
            self.store.complete(self.store.real.release(lease))
        for process in self.scheduler.processes:
            process.alive = False
            if not process.loop.is_closed():
                process.clear_remains()

    def listing(self):
        return sorted(self.store.complete(self.store.real.sessions(1000)), key=lambda found: found.session)

    def questions(self):
        states = [
            self.store.complete(read_state(self.store.real, found.session))
            for found in self.listing()
            if found.questions
        ]
        return [(state, question) for state in states for question in state.questions.values()]

    def unnotified(self):
        """The questions that wait, and of which no notification has arrived."""
        if not self.has_tenants:
            return []
        self.read_journals()
        heard = {(one.session, one.question.id, one.asked_at) for one in self.outside.notifications}
        return [
            (state.session, event.id)
            for state, question in self.questions()
            for event in self.journals[state.nonce]
            if event.type == "question.asked" and event.id == question.id
            if (state.session, event.id, event.at) not in heard
        ]

    def read_journals(self):
        self.store.complete(self._read_journals())

    async def _read_journals(self):
        for id in await self.store.real.ids("", 1000):
            if (records := await self.store.real.read(id)) and not erasure_event(records):
                known = self.journals.get(self.identities.get(id), [])
                known = known if self.identities.get(id) not in self.removed else []
                events = known + list(map(to_event, records[len(known) :]))
                assert events[0].type == "session.created", f"The journal of {id} begins with {events[0].type}."
                self.identities[id] = [one.nonce for one in events if hasattr(one, "nonce")][-1]
                self.journals[self.identities[id]] = events

    def chosen(self, operation):
        listing = [found for found in self.listing() if found.status != "erased"]
        return listing[operation["which"] % len(listing)] if listing else None

    # Commands.

    def do_send(self, server, operation):
        caller, text, found = self._message(operation)

        async def send():
            await server.hub.send(caller, operation["session"], text, agent=None if found else operation["agent"])
            self.outside.messages.append((operation["session"], text))

        server.do(send())

    def do_run(self, server, operation):
        caller, text, found = self._message(operation)
        agent = server.agents[found.agent if found else operation["agent"]]
        server.do(agent.run(text, session=operation["session"], user=caller.name, tenant=caller.tenant))

    def _message(self, operation):
        """A session that exists gets it from its owner, and only a workflow gets a plan that is made for one."""
        found = self.store.complete(self.store.real.summary(operation["session"]))
        if found and found.agent != operation["agent"]:
            operation["session"], found = f"{operation['session']}{next(self._numbers)}", None
        caller = owner_of(found) if found else Caller(operation["user"], tenant=operation.get("tenant"))
        self.outside.broken_streams[caller.name] += operation["broken_streams"]
        if caller.tenant or operation["op"] == "send":  # A program that names no tenant may write into any session.
            self.outside.senders |= {step["ref"]: caller.tenant for step, _ in walk(operation["plan"]) if "ref" in step}
        return caller, goal(caller.name, operation["plan"], caller.tenant), found

    def do_answer(self, server, operation):
        if asked := self.questions():
            state, question = asked[operation["which"] % len(asked)]
            self._last_answered = state.session
            for number, verdict in enumerate(operation["verdicts"]):
                server = self.servers[(server.slot + number) % SERVERS]
                server.do(self.answer(server, state, question, verdict, through_hub=operation["hub"]))

    async def answer(self, server, state, question, verdict, *, through_hub):
        edited = question.arguments | {"cents": 400, "express": True} if verdict == "edit" else None
        edited = edited if "ref" in question.arguments else None
        person = Caller(f"approver {next(self._numbers)}", ["approver", "finance"], state.tenant)
        self.outside.answers.append(answer := Answer(state.nonce, question, person.name, verdict != "deny", edited))
        session = server.agents[state.agent].session(state.session)
        try:
            if through_hub:
                await server.hub.answer(person, state.session, question, answer.approve, arguments=edited)
            else:
                await session.answer(question, answer.approve, arguments=edited, by=person.name, roles=person.roles)
        except (SessionBusyError, StoreError):
            return
        except TierlineError:
            answer.acknowledged = False if server.process.alive and state.nonce not in self.removed else None
            return
        answer.acknowledged = True
        if not through_hub:
            await session.resume()

    def do_resume(self, server, operation):
        if found := self.chosen(operation):
            server.do(server.hub.resume(owner_of(found), found.session))

    def do_cancel(self, server, operation):
        if found := self.chosen(operation):
            server.do(server.hub.cancel(owner_of(found), found.session))

    def do_fork(self, server, operation):
        if not (found := self.chosen(operation)):
            return
        if operation["after"] == "question.answered" and self._last_answered:
            found = self.store.complete(self.store.real.summary(self._last_answered)) or found
            if found.status == "erased":
                return
        records = self.store.complete(self.store.real.read(found.session))
        last = next((one.seq for one in reversed(records) if one.type == operation["after"]), len(records))
        id, at = f"fork{next(self._numbers)}", max(1, min(len(records), last + operation["offset"]))
        self.outside.forks[id] = operation["by"]

        async def fork():
            if operation["by"] == "program":
                await server.agents[found.agent].session(found.session).fork(at, id=id)
            else:
                admin = Caller("admin", ["admin", "finance"], found.tenant)
                await server.hub.fork(
                    admin if operation["by"] == "admin" else owner_of(found), found.session, at, id=id
                )
            await server.hub.resume(owner_of(found), id)

        server.do(fork())

    def do_follow(self, server, operation):
        async def follow(reader, session):
            async for event in server.hub.follow(reader, session, until="never"):
                if event.type == "input.received" and event.roles:  # A program may write into any session.
                    self.outside.seen.append((reader, event.text))

        if found := self.chosen(operation):
            server.do(follow(owner_of(found), found.session))

    def do_prune(self, server, operation):
        """As an operator's command would, on the store itself. It may meet a user's command half-way."""

        async def remove(session):
            return [
                one
                async for one in prune_sessions(
                    self.store.real, [session], {*FINISHED_STATUSES, *UNFINISHED_STATUSES} - {"running"}, None
                )
            ]

        if found := self.chosen(operation):
            if operation["which"] % 2:
                server.do(server.hub.cancel(owner_of(found), found.session))
                self.scheduler.run(operation["which"] / 1000)
            self.read_journals()
            nonce = self.store.complete(read_state(self.store.real, found.session)).nonce
            if self.store.complete(remove(found.session)):
                self.pruned.add(found.session)
                self.removed.add(nonce)

    def do_erase(self, server, operation):
        if found := self.chosen(operation):
            self.read_journals()
            nonce = self.store.complete(read_state(self.store.real, found.session)).nonce
            with suppress(SessionBusyError):
                self.store.complete(erase_session(self.store.real, found.session, by="officer", reason="Asked for"))
                self.pruned.add(found.session)
                self.removed.add(nonce)
                after = self.store.complete(self.store.real.summary(found.session))
                self.outside.erasures.append((found.session, found.tenant, after.tenant))

    def do_list(self, server, operation):
        async def look(caller):
            self.outside.listed += [(caller, found, None) for found in await server.hub.sessions(caller)]
            self.outside.listed += [(caller, found, asked) for found, asked in await server.hub.inbox(caller)]

        server.do(look(Caller(operation["user"], [operation["role"]], operation["tenant"])))

    def do_intrude(self, server, operation):
        """The owner's namesake in another tenant, or in none, tries a command on the session."""
        if not (found := self.chosen(operation)):
            return
        caller = Caller(owner_of(found).name, [operation["role"], "finance"], operation["tenant"])
        if caller.tenant == found.tenant or caller.is_operator:
            caller = Caller(caller.name, caller.roles, "south" if found.tenant == "north" else "north")
        state = self.store.complete(read_state(self.store.real, found.session))
        hub = server.hub
        session = found.session
        commands = {
            "send": lambda: hub.send(caller, session, goal(caller.name, [], caller.tenant)),
            "answer": lambda: hub.answer(caller, session, next(iter(state.questions), "q1"), False),
            "cancel": lambda: hub.cancel(caller, session),
            "resume": lambda: hub.resume(caller, session),
            "fork": lambda: hub.fork(caller, session, id=f"fork{next(self._numbers)}"),
            "result": lambda: hub.result(caller, session),
            "events": lambda: hub.events(caller, session),
            "follow": lambda: anext(hub.follow(caller, session), None),
        }

        async def intrude():
            await commands[operation["command"]]()
            if state.nonce not in self.removed:  # Or the id may now be the caller's own.
                self.outside.admitted.append((caller, operation["command"], session))

        self.outside.intrusions += 1
        server.do(intrude())

    # Faults.

    def do_kill(self, server, operation):
        if operation["at_once"]:
            self.kill(server)
        else:
            self.do_fail_append(server, operation)

    def do_fail_append(self, server, operation):
        if operation.get("in_mailbox"):
            server.store.mailbox_fault = operation
        else:
            server.store.fault = operation

    def kill(self, server):
        def bury():
            self.store.end_leases(server.store)
            self.store.dead.add(server.process.name)
            server.process.clear_remains()

        if server.process.alive:
            server.process.alive = False
            self.outside.on_death(server.process, self.chance)
            self.scheduler.after(0, bury)
            self._replace(server)

    def _replace(self, server):
        if self.servers[server.slot] is server:
            self.servers[server.slot] = successor = Server(self, server.slot)
            successor.process.frozen_until = self.scheduler.now + RESTART_SECONDS

    def do_freeze(self, server, operation):
        if operation["at_question"]:  # While it still holds the session, and people can see the question.
            server.store.on_question = partial(self.freeze, server, operation)
        else:
            self.freeze(server, operation)

    def freeze(self, server, operation):
        server.process.frozen_until = max(server.process.frozen_until, self.scheduler.now + operation["seconds"])
        if server.store.leases_lapse and operation["seconds"] > LEASE_SECONDS:
            self.scheduler.after(LEASE_SECONDS, partial(self.store.end_leases, server.store))

    def do_drain(self, server, operation):
        """The hub closes, and its process lives on."""
        server.do(server.hub.__aexit__())
        self._replace(server)

    def do_deploy(self, server, operation):
        self.deploy(self.release._replace(express=not self.release.express))

    def deploy(self, release):
        self.release = release
        for old in list(self.servers):
            self.do_drain(old, None)
            self.scheduler.after(2 * DRAIN_SECONDS, partial(self.kill, old))

    def do_clock(self, server, operation):
        self.scheduler.set_clock(operation["error"])
        self.scheduler.after(operation["seconds"], partial(self.scheduler.set_clock, 0.0))
