import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.histories import BLOCK, generate
from tests.simulation.known_faults import KNOWN_FAULTS
from tests.simulation.simulator import STORES, Simulator
from tierline.errors import UsageError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulator():
    with Simulator() as simulator:
        yield simulator


@pytest.mark.parametrize("store", STORES)
def test_no_history_breaks_a_promise(simulator, store):
    first = 100 * STORES.index(store)
    outcomes = {seed: simulator.run(seed, generate(seed), store) for seed in range(first, first + 12)}

    assert {seed: outcome.violations for seed, outcome in outcomes.items() if outcome.violations} == {}
    reached = {name for outcome in outcomes.values() for name, count in outcome.counts.items() if count}
    assert reached >= {"deaths", "payments", "calls, unknown", "session.forked", "questions, unknown_outcome"}


@pytest.mark.parametrize("store", STORES)
def test_no_history_with_tenants_breaks_a_promise(simulator, store):
    outcomes = {seed: simulator.run(seed, generate(seed), store) for seed in range(32, 36)}

    assert {seed: outcome.violations for seed, outcome in outcomes.items() if outcome.violations} == {}
    reached = {name for outcome in outcomes.values() for name, count in outcome.counts.items() if count}
    assert reached >= {"intrusions", "erasures", "notifications"}


def test_no_history_of_long_running_work_breaks_a_promise(simulator):
    seeds = range(2020, 2032)
    outcomes = {seed: simulator.run(seed, generate(seed), STORES[seed % 3]) for seed in seeds}

    assert {seed: outcome.violations for seed, outcome in outcomes.items() if outcome.violations} == {}
    reached = {name for outcome in outcomes.values() for name, count in outcome.counts.items() if count}
    assert reached >= {"signal.received", "tool.deferred", "tool.retrying", "undo.finished"}


@pytest.mark.parametrize(
    ("seed", "store"),
    [
        (1172, "memory"),
        (1607, "sqlite"),
        (2883, "memory"),
        (2947, "sqlite"),
        (3333, "memory"),
        (4686, "sqlite"),
        (9789, "postgres"),
    ],
)
def test_a_history_that_once_broke_a_promise_keeps_them(simulator, seed, store):
    assert simulator.run(seed, generate(seed), store).violations == []


@pytest.mark.parametrize("name", KNOWN_FAULTS)
def test_with_its_fix_taken_out_a_known_fault_is_found(simulator, name):
    """Any new call of the store changes a seed's course. So its history is also tried on the schedules of others."""
    fault = KNOWN_FAULTS[name]
    history = generate(fault.seed)

    def breaks(seed):
        return fault.promise in [one.promise for one in simulator.run(seed, history, "memory").violations]

    with fault.undo_fix():
        seed = next(filter(breaks, range(fault.seed, fault.seed + 200 * BLOCK, 2 * BLOCK)), None)

    assert seed is not None, "Find a seed with: make simulate ARGS='--store memory --fault NAME'"
    assert not breaks(seed)


def test_a_failure_shrinks_and_takes_the_same_course_in_any_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "0", "--fault", "client_timeout_is_a_plain_failure"]
    first, second = (
        subprocess.run(
            command,
            capture_output=True,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hashing},
        )
        for hashing in "12"
    )

    shrunk = [json.loads(line) for line in first.stdout.partition("\n\n")[0].splitlines()]
    assert (first.returncode, first.stdout) == (1, second.stdout)
    assert len(shrunk) <= 2 < len(generate(0))


def test_a_task_that_outlives_its_workflow_after_a_failed_append_gets_that_error(simulator, monkeypatch):
    """Nobody awaits that task, so whether its error is reported depends on the garbage collector."""
    messages = []
    monkeypatch.setattr(UsageError, "__init__", lambda self, message: messages.append(message))

    simulator.run(4080, generate(4080), "memory")

    assert [message for message in messages if message.startswith("Keyed steps")] == []
