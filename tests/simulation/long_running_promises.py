"""The promises of signals, background calls, deploys, jobs and undo, judged by the outside's books and the journals."""

import itertools
from collections import Counter, defaultdict

from tests.simulation.long_running import has_failed_by_code
from tests.simulation.outside import UNDO_TOOLS
from tests.simulation.releases import BREAKING_CHANGES
from tests.simulation.waits import waits_of
from tierline.core.messages import UserMessage


def _of_type(events, type):
    return [event for event in events if event.type == type]


def _is_within(path, place):
    return f"{path}/".startswith(f"{place}/")


def _own(judge, type):
    """The events of that type, with their sessions, but for the copies that a fork was given."""
    return [(session, event) for session in judge.journals for event in _of_type(judge.own_events(session), type)]


def _undone_run(events):
    """The number of the run that the last one undoes, if it does."""
    starts = _of_type(events, "run.started")
    return next(one.undoes for one in starts if one.run == starts[-1].run)


def _sent(judge, event):
    return judge.outside.signals[event.value["number"] - 1]


def _is_same(signal, other):
    return signal is other or (signal.key and (signal.name, signal.key) == (other.name, other.key))


def an_acknowledged_signal_is_kept(judge):
    """One in the mailbox may go with a session that is removed, and with its repeats if its value is refused."""
    removed = judge.world.removed
    for signal in (one for one in judge.outside.signals if one.acknowledged_at):
        if signal.session:
            journals = [judge.journals[signal.session]]
            kept = [signal] if signal.session in removed else []
        else:
            journals = [events for events in judge.journals.values() if events[0].tenant == signal.tenant]
            kept = judge.world.signals_in_mailbox() + [one for one in judge.outside.signals if one.is_malformed]
            kept += [signal] if any(judge.journals[one][0].tenant == signal.tenant for one in removed) else []
        kept += [_sent(judge, event) for events in journals for event in _of_type(events, "signal.received")]
        if not any(_is_same(signal, other) for other in kept):
            yield f"signal {signal.number} is nowhere"


def a_signal_in_time_ends_its_wait(judge):
    if "clock" in judge.world.operations:
        return
    for session, event in _own(judge, "signal.received"):
        signal = _sent(judge, event)
        for wait in waits_of(judge.journals[session]):
            has_timed_out = wait.end and wait.end.type == "value.recorded"
            is_passed_over = event.seq > wait.start.seq and not event.path
            is_for_it = wait.start.name == signal.name and signal.session and signal.acknowledged_at
            if has_timed_out and is_passed_over and is_for_it and signal.acknowledged_at < wait.start.until.timestamp():
                yield f"{wait.start.path} of {judge.name(session)} timed out, and signal {signal.number} had come"


def a_signal_ends_at_most_one_wait(judge):
    for number, count in Counter(event.value["number"] for _, event in _own(judge, "signal.received")).items():
        if count > 1:
            yield f"signal {number} was received {count} times"
    takers = defaultdict(set)
    for (session, ref), numbers in judge.outside.receipts.items():
        for number in numbers - {None}:
            takers[session, number].add(ref)
    yield from (f"the waits {sorted(refs)} returned signal {at[1]}" for at, refs in takers.items() if len(refs) > 1)


def a_wait_takes_at_most_one_signal(judge):
    """Under any key that a release has given it or the steps above it."""
    for session, events in judge.journals.items():
        taken = [wait for wait in waits_of(events) if wait.end and wait.end.type == "signal.received"]
        paths = [wait.start.path for wait in taken if not _sent(judge, wait.end).is_malformed]
        for path, count in Counter(path.replace("/t.", "/s.") for path in paths).items():
            if count > 1:
                yield f"{path} of {judge.name(session)} took {count} signals"


def a_wait_always_returns_the_same(judge):
    """Code that does not know the key of a wait can see a sleep win the race against it."""
    raced = {step["ref"] for step, _ in judge.world.steps if step.get("patience")}
    excused = raced if judge.world.changes & BREAKING_CHANGES else set()
    for (session, ref), numbers in judge.outside.receipts.items():
        if len(numbers - {None} if ref in excused else numbers) > 1:
            yield f"wait {ref} of {judge.name(session)} returned {sorted(numbers, key=str)}"


def a_signal_counts_once_for_its_key(judge):
    counts = Counter()
    for session, events in judge.journals.items():
        for event in _of_type(events, "signal.received"):
            if (signal := _sent(judge, event)).key:
                counts[judge.name(session), session, signal.name, signal.key] += 1
    for _, event in _own(judge, "signal.received"):
        if (signal := _sent(judge, event)).key and not signal.session:
            counts["the hub", signal.tenant, signal.name, signal.key] += 1
    yield from (f"{at[0]} took {at[2]} with the key {at[3]} {n} times" for at, n in counts.items() if n > 1)


def a_signal_reaches_only_whom_it_is_for(judge):
    for session, event in _own(judge, "signal.received"):
        signal = _sent(judge, event)
        is_pruned = signal.session in judge.world.removed  # Its id may have passed to another session.
        if signal.tenant != judge.journals[session][0].tenant and not is_pruned:
            yield f"signal {signal.number} of {signal.tenant} reached {judge.name(session)}"
        if signal.is_refused:
            yield f"signal {signal.number} was refused, and reached {judge.name(session)}"
    waits = {step["ref"]: step for step, _ in judge.world.steps if step["do"] == "wait"}
    for (_, ref), numbers in judge.outside.receipts.items():
        for signal in (judge.outside.signals[number - 1] for number in numbers - {None}):
            if signal.name != waits[ref]["name"] or (signal.is_malformed and waits[ref]["is_typed"]):
                yield f"wait {ref} returned signal {signal.number}"


def _deferred_by_the_first_agent(events):
    return [event for event in _of_type(events, "tool.deferred") if event.path.count("/") == 2]


def a_message_leaves_background_calls_alone(judge):
    for session, events in judge.journals.items():
        for deferred in _deferred_by_the_first_agent(events):
            for event in events[deferred.seq :]:
                text = getattr(event, "reason", None) or getattr(event, "value", None)
                if _is_within(event.path, deferred.path) and "a new request replaced" in str(text):
                    yield f"a message ended {event.path} of {judge.name(session)}"


def a_background_result_reaches_the_model_once(judge):
    for session, messages in judge.outside.requests.items():
        events = judge.journals.get(session, ())
        told = sum(one.text.count("[The background call") for one in messages if isinstance(one, UserMessage))
        made = len(_deferred_by_the_first_agent(events))
        has_completed = events and getattr(events[-1], "status", "") == "completed" and not _undone_run(events)
        if events and (told > made or (has_completed and told < made)):
            yield f"the model of {judge.name(session)} was told {told} results of {made} background calls"


def a_session_finishes_after_a_mend(judge):
    for session, events in judge.journals.items():
        if has_failed_by_code(events) and session not in judge.world.removed:
            yield f"{judge.name(session)} cannot go on: {_of_type(events, 'run.finished')[-1].error}"


def a_job_starts_once(judge):
    for session, events in judge.journals.items():
        if job := judge.world.jobs.get(judge.name(session)):
            count = sum(event.text == job[2] for event in _of_type(events, "input.received"))
            if count > 1:
                yield f"{judge.name(session)} was given its goal {count} times"


def _makers(events):
    """By path: the session that last began the write there, and the event."""
    maker, found = None, {}
    for event in events:
        maker = getattr(event, "nonce", maker)
        if event.type == "tool.started" and event.effect in ("write", "idempotent"):
            found[event.path] = (maker, event)
    return found


def _undone_by(judge, refund):
    requests = _of_type(judge.journals[refund.session], "tool.requested")
    return next(event.undoes for event in requests if event.path == refund.path)


def _was_decided_by_a_person(judge, refund):
    """Each step for one write has a key that begins with that write's number."""
    steps = refund.path.rpartition(".")[0] + "."
    asked = [one.question for one in judge.approvals if one.session == refund.session]
    return any(one.path.startswith(steps) and one.cause in ("unknown_outcome", "fork") for one in asked)


def a_write_is_undone_at_most_once_without_a_person(judge):
    unasked = [one for one in judge.outside.refunds if not _was_decided_by_a_person(judge, one)]
    for (session, path), count in Counter((one.session, _undone_by(judge, one)) for one in unasked).items():
        if count > 1:
            yield f"{path} of {judge.name(session)} was undone {count} times"
    paid = Counter(one.ref for one in judge.outside.payments)
    found = {one.path for _, one in _own(judge, "tool.reconciled")}  # A hook also finds another attempt's payment.
    for ref, count in Counter(one.ref for one in unasked if _undone_by(judge, one) not in found).items():
        if count > paid[ref]:
            yield f"{ref} was paid {paid[ref]} times, and refunded {count} times"
    for (_, path), count in Counter((one.session, one.path) for one in judge.outside.refunds).items():
        if count > 1:
            yield f"the undo at {path} ran {count} times"


def writes_are_undone_last_first(judge):
    for session, events in judge.journals.items():
        undos = defaultdict(list)
        for event in _of_type(events, "tool.requested"):
            if event.undoes:
                undos[event.path.rpartition("/")[0]].append(event)
        for requests in undos.values():
            before = events[: requests[0].seq]
            starts = _makers(before)
            ends = {event.path: event.seq for event in _of_type(before, "tool.finished")}
            for first, second in itertools.combinations([one.undoes for one in requests], 2):
                if ends.get(first, len(events)) < starts[second][1].seq:
                    yield f"{first} of {judge.name(session)} was undone before the later {second}"


def an_undo_goes_through_policy(judge):
    for refund in judge.outside.refunds:
        if refund.tool == "void" or (refund.tool == "recall" and not judge.approvals_of(refund)):
            yield f"{refund.tool} ran at {refund.path} of {judge.name(refund.session)}"


def an_undo_tells_the_truth(judge):
    refunded = {(one.ref, _undone_by(judge, one)) for one in judge.outside.refunds}
    for session, ending in _own(judge, "undo.finished"):
        events = judge.journals[session][: ending.seq]
        items = {item.path: item for item in ending.items}
        for item in ending.items:
            is_refunded = (item.arguments["ref"], item.path) in refunded
            has_hook = item.tool.removesuffix("_v2").removesuffix("_later") in UNDO_TOOLS
            if item.status == "undone" and not is_refunded:
                yield f"{item.path} of {judge.name(session)} is called undone, and the bank has no refund"
            if item.status == "irreversible" and has_hook and "remove a tool" not in judge.world.changes:
                yield f"{item.path} of {judge.name(session)} is called irreversible: {item.reason}"
        makers = _makers(events)
        for payment in judge.outside.payments:
            maker, start = makers.get(payment.path, (None, None))
            is_listed = payment.path in items or payment.tool == "top_up"
            is_later = any(one.path == payment.path for one in judge.journals[session][ending.seq :])
            if maker == payment.session == session and _covers(ending, start, events) and not (is_listed or is_later):
                yield f"{ending.path} of {judge.name(session)} left out {payment.path}"


def _covers(ending, start, events):
    """Whether the write that began with `start` is among those of the undo that `ending` ends."""
    owner = ending.path.rpartition("/")[0]
    if "/" in owner:
        return _is_within(start.path, owner)
    return _undone_run(events) == _of_type(events[: start.seq], "run.started")[-1].run


CHECKS = (
    an_acknowledged_signal_is_kept,
    a_signal_in_time_ends_its_wait,
    a_signal_ends_at_most_one_wait,
    a_wait_takes_at_most_one_signal,
    a_wait_always_returns_the_same,
    a_signal_counts_once_for_its_key,
    a_signal_reaches_only_whom_it_is_for,
    a_message_leaves_background_calls_alone,
    a_background_result_reaches_the_model_once,
    a_session_finishes_after_a_mend,
    a_job_starts_once,
    a_write_is_undone_at_most_once_without_a_person,
    writes_are_undone_last_first,
    an_undo_goes_through_policy,
    an_undo_tells_the_truth,
)
