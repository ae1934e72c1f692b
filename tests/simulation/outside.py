"""The world outside Tierline, with its own books: a bank, a model's provider, and what people were shown and told."""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import httpx

SLOW = 2.5  # Seconds that the bank may take, which is within a tool's timeout.
TIMEOUT = 4.0
UNDO_TOOLS = {"pay": "refund", "pay_retried": "refund", "top_up": "refund", "wire": "recall", "pay_checked": "void"}
NOTIFICATION_FATES = ("ok", "ok", "ok", "ok", "slow", "slow", "refused", "lost")


@dataclass(frozen=True)
class Payment:
    session: str  # Its identity, which a later session of the same id does not share.
    path: str
    tool: str
    ref: int
    arguments: dict
    key: str
    tenant: str | None  # As the tool was told.

    @property
    def is_refund(self):
        return self.tool in UNDO_TOOLS.values()


@dataclass
class Signal:
    number: int  # It is in the value, and no other has it.
    session: str | None  # Its identity. Without one, the hub is to find the session.
    tenant: str | None
    name: str
    key: str | None
    is_malformed: bool
    acknowledged_at: float | None = None
    is_refused: bool = False


@dataclass
class Answer:
    """`acknowledged` is None if whoever gave it never learnt whether it counted."""

    session: str
    question: object
    by: str
    approve: bool
    edited: dict | None
    acknowledged: bool | None = None


class Outside:
    def __init__(self, scheduler, fates):
        self.payments = []
        self.refunds = []
        self.signals = []
        self.receipts = defaultdict(set)  # By identity and ref: the numbers of the signals that a wait returned.
        self.requests = {}  # By identity: the messages of the longest that its model was sent.
        self.checks = Counter()
        self.answers = []
        self.messages = []  # Those that were acknowledged.
        self.forks = {}  # By identity: the parent's, and whether an approver forked it.
        self.winners = defaultdict(set)
        self.charges = Counter()  # Dollars, by tenant, user and day.
        self.seen = []  # The texts that a stream showed, with its reader.
        self.broken_streams = Counter()
        self.senders = {}  # By ref: the tenant whose goal held it.
        self.listed = []  # The sessions that a listing or an inbox showed, with its reader and any question.
        self.intrusions = 0
        self.admitted = []  # The commands that were carried out for a caller of another tenant than the session's.
        self.erasures = []  # The session, with its tenant before and after.
        self.notifications = []  # Those that arrived, whether or not their sender learnt of it.
        self.failed_notifications = set()  # The ids of those that arrived, and whose sender was told otherwise.
        self._scheduler = scheduler
        self._fates = fates
        self._attempts = Counter()
        self.in_flight = {}

    async def pay(self, process, payment):
        """As a blocking client on a thread would: a cancellation does not call the request back."""
        if not process.alive:
            raise httpx.ConnectError("The process is dead.")
        order = (payment.ref, payment.is_refund)
        fates, attempt = self._fates.get(order, ()), self._attempts[order]
        self._attempts[order] += 1
        fate = fates[attempt] if attempt < len(fates) else "ok"
        if fate == "refused":
            raise httpx.ConnectError("Connection refused")
        if fate != "lost":
            self._send(process, payment, {"slow": SLOW, "timeout": TIMEOUT + 1}.get(fate, 0))
        await asyncio.sleep({"slow": SLOW + 0.01, "timeout": 60}.get(fate, 0.01))
        if fate not in ("ok", "slow"):
            await _lose_reply(fate)
        return "Paid."

    def _send(self, process, payment, seconds):
        def arrive():
            if self.in_flight.pop(token, None):
                self._book(payment)

        self.in_flight[token := object()] = (process, payment)
        self._scheduler.after(seconds, arrive)

    def on_death(self, process, chance):
        """What a process had sent arrives at once, or never."""
        for token, (sender, payment) in list(self.in_flight.items()):
            if sender is process:
                del self.in_flight[token]
                if chance.random() < 0.5:
                    self._book(payment)

    def _book(self, payment):
        """Only for a top-up does the bank look at the idempotency key."""
        if not (payment.tool == "top_up" and self.find(payment.key)):
            (self.refunds if payment.is_refund else self.payments).append(payment)

    def find(self, key):
        return "Paid." if any(payment.key == key for payment in self.payments) else None

    def charge(self, tenant, user, day, usd):
        self.charges[tenant, user, day] += usd

    async def notify(self, process, chance, notification):
        fate = chance.choice(NOTIFICATION_FATES)
        await asyncio.sleep(0.3 if fate == "slow" else 0.01)
        if fate == "refused" or not process.alive:
            raise httpx.ConnectError("Connection refused")
        self.notifications.append(notification)
        await asyncio.sleep(0.3 if fate == "slow" else 0.01)
        if fate == "lost":
            self.failed_notifications.add(notification.id)
            await _lose_reply(fate)

    @staticmethod
    def today():
        return int(time.time() // 86_400)


async def _lose_reply(fate):
    request = httpx.Request("POST", "http://bank.invalid/payments")
    match fate:
        case "gateway":
            httpx.Response(504, request=request).raise_for_status()
        case "wrapped":
            raise RuntimeError("The payment failed.") from httpx.ReadTimeout("timed out", request=request)
        case "grouped":
            async with asyncio.TaskGroup() as group:
                group.create_task(_lose_reply("lost"))
    raise httpx.ReadError("Connection reset by peer", request=request)
