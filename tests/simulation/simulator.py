"""Runs one history on a store, and shrinks one that breaks a promise."""

import asyncio
import copy
import logging
import random
import tempfile
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import time_machine

from tests.simulation.histories import is_long_running
from tests.simulation.long_running import LongRunningWorld
from tests.simulation.promises import Violation, violations
from tests.simulation.scheduler import EPOCH
from tests.simulation.world import World
from tierline.foundation.stores import open_store

STORES = ("memory", "sqlite", "postgres")
MAX_SHRINKS = 400
COUNTED_EVENTS = {"session.forked", "tool.reconciled", "signal.received", "wait.cancelled", "tool.deferred"}
COUNTED_EVENTS |= {"tool.retrying", "step.reopened", "undo.finished"}


class Outcome(NamedTuple):
    violations: list[Violation]
    trace: list[str]  # What happened, without whatever differs from run to run.
    counts: Counter
    errors: list[BaseException]


def run_inline(work):
    """A script's thread would finish at a time of its own."""
    future = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future


class Simulator:
    """Use it with `with`. It needs a thread on which no event loop is running."""

    def __enter__(self):
        self._stack = ExitStack()
        self._loop = asyncio.new_event_loop()
        self._stack.callback(self._loop.close)
        self._postgres = None
        logging.disable(logging.WARNING)
        self._stack.callback(logging.disable, logging.NOTSET)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, seed, history, store):
        history = copy.deepcopy(history)
        with (
            self._empty(store) as real,
            time_machine.travel(EPOCH, tick=False) as clock,
            patch("tierline.channels.hub.notifier._jitter", random.Random(seed)),
            patch("tierline.orchestration.kernel.supervisor.random", random.Random(seed)),
            patch("tierline.capabilities.code.interpreter.spawn_thread", run_inline),
            patch(
                "tierline.capabilities.code.script.run_in_thread", lambda work: asyncio.wrap_future(run_inline(work))
            ),
        ):
            world = (LongRunningWorld if is_long_running(seed) else World)(seed, history, real, self._loop, clock)
            try:
                try:
                    world.play(history)
                    came_to_rest = world.recover()
                except TimeoutError:
                    came_to_rest = False
                found = list(violations(world, came_to_rest))
            except Exception as error:
                world.errors.append(("", error))
                found = [Violation("every journal can be read", repr(error))]
            finally:
                world.close()
        return Outcome(found, list(_trace(world)), _counts(world), [error for _, error in world.errors if error])

    def shrink(self, seed, history, store, promise):
        """A smaller history that breaks the same promise."""
        tries = 0
        while True:
            before = history
            position = 0
            while position < len(smaller := list(_smaller(history))) and tries < MAX_SHRINKS:
                tries += 1
                if any(one.promise == promise for one in self.run(seed, smaller[position], store).violations):
                    history = smaller[position]
                else:
                    position += 1
            if history is before:
                return history

    @contextmanager
    def _empty(self, store):
        if store == "memory":
            yield open_store(":memory:")
        elif store == "sqlite":
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                yield open_store(Path(folder) / "runs.db")
        else:
            yield self._empty_postgres()

    def _empty_postgres(self):
        from tests.support.postgres import database, sql

        self._postgres = self._postgres or self._stack.enter_context(database())
        store = open_store(self._postgres)
        for id in self._loop.run_until_complete(store.ids("", 1000)):
            lease = self._loop.run_until_complete(store.acquire(id, lambda: None, force=True))
            self._loop.run_until_complete(store.remove(lease))
            self._loop.run_until_complete(store.release(lease))
        tables = ("ledger", "signals", "signal_waiters", "ready_addresses", "signal_totals")
        sql(self._postgres, "; ".join(f"DELETE FROM tierline.{table}" for table in tables))
        return store


def _smaller(value):
    """The same, with one item of one list left out: an operation, a step, a fate or an answer."""
    if isinstance(value, list):
        for position in reversed(range(len(value))):
            if len(value) > 1 or isinstance(value[0], str):
                yield value[:position] + value[position + 1 :]
        for position, item in enumerate(value):
            yield from ([*value[:position], one, *value[position + 1 :]] for one in _smaller(item))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from (value | {name: one} for one in _smaller(item))


def _trace(world):
    names = {}
    for session, events in world.journals.items():
        start = max(event.seq for event in events if hasattr(event, "nonce"))
        names[session] = name = events[start - 1].session
        for event in events[start - 1 :]:
            fields = ("tool", "id", "cause", "approve", "arguments", "outcome", "status", "error", "displaces", "spent")
            fields += ("name", "until", "undoes", "has_replied", "remedy")
            details = " ".join(f"{one}={value}"[:120] for one in fields if (value := getattr(event, one, None)))
            details += f" {event.value}" if event.type == "signal.received" else ""
            yield f"{name} {event.seq:3} {event.at.timestamp() - EPOCH:8.3f} {event.type} {event.path} {details}"
    for payment in world.outside.payments + world.outside.refunds:
        yield f"bank: {names.get(payment.session)} {payment.path} {payment.arguments}"


def _counts(world):
    """So that a sweep can show that it did reach what it is there to try."""
    events = [event for journal in world.journals.values() for event in journal]
    counts = Counter(f"questions, {event.cause}" for event in events if event.type == "question.asked")
    counts.update(f"calls, {event.outcome}" for event in events if event.type == "tool.finished")
    counts.update(f"runs, {event.status}" for event in events if event.type == "run.finished")
    counts.update(event.type for event in events if event.type in COUNTED_EVENTS)
    counts.update("runs, failed by code" for event in events if getattr(event, "cause", None) == "code")
    counts.update(payments=len(world.outside.payments), deaths=len(world.store.dead), events=len(events))
    counts.update(notifications=len(world.outside.notifications), erasures=len(world.outside.erasures))
    counts.update(intrusions=world.outside.intrusions, refunds=len(world.outside.refunds))
    return counts
