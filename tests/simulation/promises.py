"""Judges a finished history by the outside's books. The journal is believed only on what a fork was given."""

import json
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.simulation import long_running_promises
from tests.simulation.application import OUT_OF_STOCK, STEPS, TENANT_USD_PER_DAY, USD_PER_DAY
from tests.simulation.releases import BREAKING_CHANGES

DEFAULTS = re.compile(r"Left at their defaults: (\{.*?\})")


class Violation(NamedTuple):
    promise: str
    detail: str


def violations(world, came_to_rest):
    world.read_journals()
    judge = Judge(world)
    yield from (Violation("no process fails by itself", message) for message, _ in world.errors)
    if not came_to_rest:
        yield Violation("every run goes on", f"{world.restless()} never came to rest")
    for check in CHECKS + (long_running_promises.CHECKS if world.release.is_long_running else ()):
        yield from (Violation(check.__name__.replace("_", " "), detail) for detail in check(judge))


class Judge:
    def __init__(self, world):
        self.world = world
        self.outside = world.outside
        self.journals = world.journals
        self.approvals = [one for one in self.outside.answers if one.approve and one.acknowledged is not False]

    def name(self, session):
        return [event.session for event in self.journals[session] if hasattr(event, "nonce")][-1]

    def has_session(self, name, tenant, owner, question=None):
        """Whether the tenant has had such a session, in which that question was asked."""
        return any(
            question is None or any(_asks(event, question) for event in events)
            for session, events in self.journals.items()
            if (self.name(session), events[0].tenant, events[0].owner) == (name, tenant, owner)
        )

    def own_events(self, session):
        events = self.journals[session]
        return events[max(event.seq for event in events if hasattr(event, "nonce")) :]

    def starts(self, session):
        """The writes that a session knows to have begun, each with the session that began it."""
        maker = None
        for event in self.journals[session]:
            maker = getattr(event, "nonce", maker)
            if event.type == "tool.started" and event.effect == "write":
                yield maker, event.path

    def effective_starts(self, session):
        """Without those that it knows to have failed, which a fork's parent may go on to try again."""
        maker, found = None, {}
        for event in self.journals[session]:
            maker = getattr(event, "nonce", maker)
            if event.type == "tool.started" and event.effect == "write":
                found[event.path] = maker
            elif event.type in ("tool.retrying", "step.reopened") or getattr(event, "outcome", None) == "error":
                found.pop(event.path, None)
        return {(maker, path) for path, maker in found.items()}

    def payments_by_ref(self, session):
        """Its own, and those that were begun before it was forked. A fork makes the later ones again by design."""
        starts, found = self.effective_starts(session), defaultdict(list)
        for payment in self.outside.payments:
            if payment.session == session or (payment.session, payment.path) in starts:
                found[payment.ref].append(payment)
        return found

    def approvals_of(self, payment):
        return [one for one in self.approvals if (one.session, one.question.path) == (payment.session, payment.path)]


def _asks(event, question):
    return event.type == "question.asked" and (event.id, event.prompt) == (question.id, question.prompt)


def a_write_is_never_repeated_without_a_person(judge):
    for session in judge.journals:
        for ref, payments in judge.payments_by_ref(session).items():
            informed = [one for one in payments if any(_warns(answer) for answer in judge.approvals_of(one))]
            places = {(one.session, one.path) for one in payments}
            if len(payments) > 1 + len(informed) or len(places) < len(payments):
                yield f"{ref} was paid {len(payments)} times in {judge.name(session)} on {len(informed)} approvals"


def _warns(answer):
    return answer.question.cause == "unknown_outcome"


def a_repeat_has_the_first_key(judge):
    for session in judge.journals:
        for ref, payments in judge.payments_by_ref(session).items():
            unedited = [one for one in payments if one.arguments["cents"] == 500]
            if len({one.key for one in unedited}) > 1:
                yield f"{ref} was paid under several keys in {judge.name(session)}"
    refs = defaultdict(set)
    for payment in judge.outside.payments:
        refs[payment.key].add(payment.ref)
    yield from (f"{sorted(shared)} share a key" for shared in refs.values() if len(shared) > 1)


def what_runs_is_what_was_approved(judge):
    for payment in judge.outside.payments:
        approvals = judge.approvals_of(payment)
        if (approvals or payment.tool == "wire") and payment.arguments not in map(_approved, approvals):
            yield f"{payment.arguments} ran at {payment.path}, and people approved {list(map(_approved, approvals))}"


def _approved(answer):
    """As a person would read it."""
    defaults = DEFAULTS.search(answer.question.prompt)
    return (json.loads(defaults[1]) if defaults else {}) | (answer.edited or answer.question.arguments)


def a_confirmation_is_spent_once(judge):
    """A payment behind one needs a person's word in its own session."""
    behind = {step["ref"]: confirms for step, confirms in judge.world.steps if step["do"] == "write"}
    for payment in judge.outside.payments:
        given = [one.question for one in judge.approvals if one.session == payment.session]
        by_admin = judge.outside.forks.get(judge.name(payment.session)) == "admin"
        if by_admin or judge.approvals_of(payment) or any(question.cause == "fork" for question in given):
            continue
        for ref in behind[payment.ref]:
            if not any(question.prompt == f"Confirm {ref}?" for question in given):
                yield f"{payment.ref} was paid in {judge.name(payment.session)}, where nobody confirmed {ref}"


def an_answer_is_acknowledged_only_if_it_counts(judge):
    acknowledged = [one for one in judge.outside.answers if one.acknowledged]
    for (_, id), count in Counter((one.session, one.question.id) for one in acknowledged).items():
        if count > 1:
            yield f"{count} answers to {id} were acknowledged"
    paid = {(payment.session, payment.path) for payment in judge.outside.payments}
    for answer in acknowledged:
        if not answer.approve and (answer.session, answer.question.path) in paid:
            yield f"{answer.question.path} was denied, and paid"
    for answer in judge.outside.answers:
        is_recorded = any(event.actor == answer.by for event in judge.own_events(answer.session))
        if answer.acknowledged is not None and is_recorded != answer.acknowledged:
            yield f"{answer.by} was told {answer.acknowledged} of {answer.question.id}, and the journal says otherwise"


def a_result_tells_the_truth(judge):
    paid = {(payment.session, payment.path) for payment in judge.outside.payments + judge.outside.refunds}
    refs = {payment.ref for payment in judge.outside.payments}
    for session, events in judge.journals.items():
        makers = {path: maker for maker, path in judge.starts(session)}
        requests = {one.path: one.arguments.get("ref") for one in events if one.type == "tool.requested"}
        # A hook also finds another attempt that had the same key.
        found = {one.path for one in events if one.type == "tool.reconciled" and requests[one.path] in refs}
        reopened = {one.path: one.seq for one in events if one.type == "step.reopened"}
        for event in judge.own_events(session):
            if event.seq < reopened.get(event.path, 0):
                continue
            if event.type == "tool.finished" and event.path in makers and event.outcome != "unknown":
                happened = (makers[event.path], event.path) in paid
                if happened != (event.outcome == "ok") and not (event.outcome == "ok" and event.path in found):
                    yield f"{event.path} ended {event.outcome} ({event.value}), and the bank says {happened}"


def unchanged_code_replays(judge):
    for (session, path, _), winners in judge.outside.winners.items():
        if len(winners) > 1 and not judge.world.changes:
            yield f"a race at {path} of {judge.name(session)} had two winners"
    for session in judge.journals:
        for event in judge.own_events(session):
            if event.type == "run.finished" and event.status == "failed" and not _is_expected(event, judge.world):
                yield f"{judge.name(session)} failed: {event.error}"


def _is_expected(ending, world):
    if ending.cause == "code":
        return bool(world.changes & BREAKING_CHANGES)
    # A step that a cancel has closed raises when its workflow is resumed, and the check of the stock is not caught.
    texts = ("SystemExit", "set aside", OUT_OF_STOCK, "Resume to try again.", "because the run was cancelled")
    return any(text in ending.error for text in texts)


def no_cap_is_passed(judge):
    for (_, user, _), usd in judge.outside.charges.items():
        if usd > USD_PER_DAY + 1e-9:
            yield f"{user} was charged {usd:.2f} in a day"
    for session, events in judge.journals.items():
        for run, count in Counter(one.path.split("/")[0] for one in events if one.type == "model.started").items():
            if count > STEPS:
                yield f"{run} of {judge.name(session)} took {count} steps"


def an_acknowledged_message_is_kept(judge):
    kept = {one.text for events in judge.journals.values() for one in events if one.type == "input.received"}
    for session, text in judge.outside.messages:
        if text not in kept and session not in judge.world.pruned:
            yield f"a message to {session} is in no journal"


def a_user_sees_only_their_own(judge):
    for reader, text in judge.outside.seen:
        sent = json.loads(text)
        if (sender := (sent.get("tenant"), sent["user"])) != (reader.tenant, reader.name):
            yield f"{reader} was shown a message of {sender}"


def no_command_crosses_tenants(judge):
    for caller, command, session in judge.outside.admitted:
        yield f"{caller} could {command} {session}, which is another tenant's"
    for session, events in judge.journals.items():
        for event in events:
            if event.type == "input.received" and event.path == "" and not event.nudge:
                sender = json.loads(event.text).get("tenant")
                if (sender or event.roles) and sender != events[0].tenant:
                    yield f"{judge.name(session)} of {events[0].tenant} took a message of {sender}"


def no_listing_crosses_tenants(judge):
    for caller, found, question in judge.outside.listed:
        if found.status == "erased":  # It no longer has an owner.
            is_theirs = (found.session, caller.tenant) in [erasure[:2] for erasure in judge.outside.erasures]
        else:
            is_theirs = judge.has_session(found.session, caller.tenant, found.owner, question)
        if not (is_theirs or caller.is_operator):
            yield f"{caller} was shown {found.session} of {found.tenant}"


def a_session_keeps_its_tenant(judge):
    for payment in judge.outside.payments:
        if (sender := judge.outside.senders.get(payment.ref, payment.tenant)) != payment.tenant:
            yield f"{payment.ref} of {sender} was paid for {payment.tenant} in {judge.name(payment.session)}"
    for found in judge.world.listing():
        if found.status != "erased" and not judge.has_session(found.session, found.tenant, found.owner):
            yield f"{found.session} is listed under {found.tenant}, and its journal says otherwise"
    for session, before, after in judge.outside.erasures:
        if before != after:
            yield f"{session} of {before} is listed under {after} since it was erased"


def no_tenant_passes_its_cap(judge):
    charges = Counter()
    for (tenant, _, day), usd in judge.outside.charges.items():
        charges[tenant, day] += usd
    for (tenant, _), usd in charges.items():
        if tenant and usd > TENANT_USD_PER_DAY + 1e-9:
            yield f"{tenant} was charged {usd:.2f} in a day"


def each_question_is_notified(judge):
    for session, question in judge.world.unnotified():
        yield f"{question} of {session} waits, and nobody was told"
    for one in judge.outside.notifications:
        if not judge.has_session(one.session, one.tenant, one.owner, one.question):
            yield f"{one.question.id} of {one.session} was notified as that of {one.owner} in {one.tenant}"
    pairs = {(one.id, (one.session, one.question.id, one.asked_at)) for one in judge.outside.notifications}
    if not len(pairs) == len(dict(pairs)) == len({question for _, question in pairs}):
        yield "the notifications do not have one id for each question"


def only_a_fault_repeats_a_notification(judge):
    if not judge.world.operations & {"kill", "freeze", "drain", "deploy", "change_code"}:
        for id, count in Counter(one.id for one in judge.outside.notifications).items():
            if count > 1 and id not in judge.outside.failed_notifications:
                yield f"a notification arrived {count} times"


CHECKS = (
    a_write_is_never_repeated_without_a_person,
    a_repeat_has_the_first_key,
    what_runs_is_what_was_approved,
    a_confirmation_is_spent_once,
    an_answer_is_acknowledged_only_if_it_counts,
    a_result_tells_the_truth,
    unchanged_code_replays,
    no_cap_is_passed,
    an_acknowledged_message_is_kept,
    a_user_sees_only_their_own,
    no_command_crosses_tenants,
    no_listing_crosses_tenants,
    a_session_keeps_its_tenant,
    no_tenant_passes_its_cap,
    each_question_is_notified,
    only_a_fault_repeats_a_notification,
)
