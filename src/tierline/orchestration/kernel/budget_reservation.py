"""Enforces the budget: the most that a model request could cost is reserved before it, and settled after.

So parallel requests pass no cap together. One that does not fit waits for those under way. Alone, it is given a
shorter reply, or else its branch stops.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import NoReturn

from tierline.core.errors import BudgetShareError
from tierline.core.messages import ModelLimits, Usage
from tierline.core.results import BudgetLimit
from tierline.governance.budget import SharedCap
from tierline.governance.rate_limits import reserve_rate
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.state.conversation import Conversation

SHARE_SPENT = "Its share of the budget is spent."
DEFAULT_REPLY_TOKENS = 8192  # Tokens that a reply has under a cap in dollars, unless its model may need more.
FIRST_SHARE = 0.1  # Of the money that is left, for a reply that may need more.
PREAMBLE_TOKENS = 500  # Tokens that a provider adds to a request.


class BudgetReservation:
    """For the attempts of one step."""

    def __init__(self, scope: RunScope, conversation: Conversation, path: str) -> None:
        self._scope = scope
        self._supervisor = scope.supervisor
        self._conversation = conversation
        self._path = path
        self._in_flight: asyncio.Future[None] | None = None
        self._token_entry: int | None = None  # In the ledger.
        self._usd_entries: dict[int, float] = {}  # The amounts booked, by their entries.
        self.usd = 0.0

    async def reserve(self, model: str, limits: ModelLimits, unrecorded: Sequence[Usage]) -> int | None:
        """Returns the most tokens that the reply may have. Nothing is awaited between its last check and its return."""
        supervisor = self._supervisor
        journal = supervisor.journal
        self.release()
        await supervisor.halt_if_full(self._path)
        guess = int((self._conversation.tokens + self._conversation.fixed_tokens) * self._conversation.token_scale)
        await self._check_counts(unrecorded)
        if limits.requests_per_minute:
            await reserve_rate(journal.ledger, f"requests {model} {limits.account}", 1, limits.requests_per_minute)
        if limits.tokens_per_minute:
            amount = guess + (limits.max_tokens or 0)
            account = f"tokens {model} {limits.account}"
            self._token_entry = await reserve_rate(journal.ledger, account, amount, limits.tokens_per_minute)
        most = None
        for cap in supervisor.shared_caps:
            most = await self._reserve_shared_cap(model, limits, guess, cap, most)
        waited = limits.requests_per_minute or limits.tokens_per_minute
        while waited or supervisor.budget.usd or most:
            await self._check_counts(unrecorded)
            if not (supervisor.budget.usd or most):
                break
            if fitting := await self._fit(model, limits, guess, most):
                most = fitting
                break
        self._in_flight = asyncio.get_running_loop().create_future()
        supervisor.model_requests[self._in_flight] = 2 * guess + (
            most or limits.max_tokens or limits.output_limit or DEFAULT_REPLY_TOKENS
        )
        return most

    async def settle(self, usage: Usage, *, unmetered: bool = False) -> None:
        """A reply that broke off may have gone on at the server, so all that was reserved for it counts as spent."""
        amounts = {
            entry: max(usage.usd or 0.0, booked if unmetered else 0.0) for entry, booked in self._usd_entries.items()
        }
        if self._token_entry is not None:
            amounts[self._token_entry] = usage.input_tokens + usage.output_tokens
        self._usd_entries = {}
        self._token_entry = None
        for entry, amount in amounts.items():
            await self._supervisor.journal.ledger.settle(entry, amount)

    def release(self) -> None:
        """The request's end is on record, so those that wait for it can see what is left."""
        if self._in_flight:
            del self._supervisor.model_requests[self._in_flight]
            self._in_flight.set_result(None)
            self._in_flight = None
            self.usd = 0.0

    async def _check_counts(self, unrecorded: Sequence[Usage]) -> None:
        supervisor = self._supervisor
        share = self._scope.budget_share
        while True:
            spent = sum(unrecorded, supervisor.state.usage)
            tokens = spent.input_tokens + spent.output_tokens
            if share and share.exceeded_limit(supervisor.state.steps, tokens):
                await self._stop(None)
            if met := supervisor.budget.exceeded_limit(supervisor.state.steps, tokens):
                await self._stop(met)
            limit = (share or supervisor.budget).tokens
            if limit is None or tokens + sum(supervisor.model_requests.values()) < limit:
                return
            await self._wait_for_another()

    async def _fit(self, model: str, limits: ModelLimits, guess: int, most: int | None) -> int | None:
        """The reply that the run can pay for. None after a wait, which may have changed anything."""
        supervisor = self._supervisor
        share = self._scope.budget_share
        cap = (share and share.usd) or supervisor.budget.usd or math.inf
        wanted = most or await self._wanted(model, limits, guess, cap - supervisor.state.usd)
        length, usd = await self._affordable(model, limits, guess, wanted, cap - supervisor.state.usd)
        if length < wanted and supervisor.model_requests:
            await self._wait_for_another()
            return None
        if not length:
            await self._stop(None if share and share.usd else "usd")
        self.usd = usd
        return length

    async def _reserve_shared_cap(
        self, model: str, limits: ModelLimits, guess: int, shared: SharedCap, most: int | None
    ) -> int:
        """Returns the length of the reply that was booked, which is no more than the caps before it allow."""
        supervisor = self._supervisor
        cap = shared.usd
        left = cap
        unbooked = cap  # As far as is known. The ledger says so only when it refuses a booking.
        while True:
            run_has = (supervisor.budget.usd or math.inf) - supervisor.state.usd
            wanted = await self._wanted(model, limits, guess, min(unbooked, run_has))
            wanted = min(wanted, most or wanted)
            length, usd = await self._affordable(model, limits, guess, wanted, left)
            if length < wanted and supervisor.model_requests:
                await self._wait_for_another()
                left = cap
                continue
            if not length:
                await self._stop(shared.limit)
            now = time.time()
            booking = await supervisor.journal.ledger.book(
                shared.account, usd, limit=cap, since=shared.period_start(now), at=now
            )
            if booking.number is not None:
                self._usd_entries[booking.number] = usd
                return length
            if cap - booking.used < unbooked:
                unbooked = cap - booking.used
            elif booking.pending:  # Other runs' requests, most of which will cost far less than was reserved.
                await asyncio.sleep(0.2)
            else:
                left = min(cap - booking.used, math.nextafter(usd, -math.inf))

    async def _wanted(self, model: str, limits: ModelLimits, guess: int, left: float) -> int:
        """A reply's limit. Thinking counts towards it, so it is the model's own, as far as a share of `left` pays.

        The rest is for requests that run beside this one, and is not lost if this one is cancelled. After a reply that
        was cut off, none is held back.
        """
        if limits.max_tokens:
            return limits.max_tokens
        usual = DEFAULT_REPLY_TOKENS + limits.min_tokens - 256
        cut_off_at = self._conversation.cut_off_at
        wanted = limits.output_limit or max(usual, 4 * cut_off_at)
        if wanted > usual and not cut_off_at:
            wanted = max(usual, (await self._affordable(model, limits, guess, wanted, left * FIRST_SHARE))[0])
        room = (self._scope.spec.model.window or math.inf) - 2 * guess
        return max(limits.min_tokens, int(min(wanted, room)))

    async def _affordable(
        self, model: str, limits: ModelLimits, guess: int, wanted: int, left: float
    ) -> tuple[int, float]:
        """The longest reply, up to the one wanted, that so many dollars pay for at worst, and that price."""
        # Twice the guess is a token for every two bytes. A write to the cache costs more than a plain read.
        prompt = 2 * guess + PREAMBLE_TOKENS

        def worst(reply: int) -> float | None:
            usages = (Usage(prompt, reply, cache_write_tokens=cached) for cached in (0, prompt))
            prices = [limits.usd(usage + limits.server_tools) for usage in usages]
            return None if None in prices else max(filter(None, prices), default=0.0)

        least = min(wanted, limits.min_tokens)
        if (high := worst(wanted)) is None or (low := worst(least)) is None:
            await self._supervisor.halt(
                self._path,
                "failed",
                f"The price of {model} is not known, so a cap in dollars cannot be kept. Give it in dollars for a "
                'million tokens: Model(..., price={"input": 3, "output": 15}), or price under [model_settings].',
                "price",
            )
        if high <= left:
            return wanted, high
        if low > left:
            return 0, 0.0
        return least + int((wanted - least) * (left - low) / (high - low)), left

    async def _wait_for_another(self) -> None:
        await asyncio.wait(self._supervisor.model_requests, return_when=asyncio.FIRST_COMPLETED)

    async def _stop(self, limit: BudgetLimit | None) -> NoReturn:
        """With no limit of the run's, it is only this place's share that is spent."""
        await self.settle(Usage())
        if limit is None:
            raise BudgetShareError(SHARE_SPENT)
        await self._supervisor.halt(self._path, "limit", self._supervisor.budget.limit_message(limit), limit)
