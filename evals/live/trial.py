"""One model under test: its spending, what it answered, and whose fault a failure is.

Every request goes through `Trial.model`, so none escapes the cap or the record.
"""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from tierline import Agent, Budget, Model, ModelError, Reply, Result
from tierline.core.errors import UsageError, describe_error
from tierline.core.messages import NO_LIMITS, ModelLimits, ModelStreamHandler, Request, Usage
from tierline.foundation.doctor.probes import ProbeFinding

STEPS = 6
_MAJOR_MODEL = re.compile(r"claude|gemini|gpt-(?!oss)")


class Outcome(StrEnum):
    OK = "ok"
    REFUSED = "REFUSED"
    WRONG = "WRONG"
    MODEL = "MODEL"
    ERROR = "ERROR"
    UNSUPPORTED = "n/a"
    NOT_RUN = "-"

    @property
    def failed(self) -> bool:
        return self in (Outcome.REFUSED, Outcome.WRONG, Outcome.MODEL, Outcome.ERROR)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""


class CheckError(Exception):
    """Ends a check that did not pass."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


def require(condition: object, outcome: Outcome, reason: str) -> None:
    if not condition:
        raise CheckError(outcome, reason)


@dataclass(frozen=True)
class Target:
    """A model to check. `options` are those of `Model`."""

    spec: str
    options: Mapping[str, Any] = field(default_factory=dict)


class Trial:
    """`replies` and `errors` are those of the check in hand, and `usage` is that of all checks."""

    def __init__(self, target: Target, cap: float, scratch: Path, wire_log: Path) -> None:
        self.target = target
        self.cap = cap
        self.scratch = scratch
        self.wire_log = wire_log
        self.usage = Usage()
        self.replies: list[Reply] = []
        self.errors: list[ModelError] = []
        self.stopped: str | None = None  # Why no further check can run.
        self.last_error: ModelError | None = None  # That of the last request, if it failed for good.
        self.last_request_was_sent = False
        self.findings: AsyncIterator[ProbeFinding] | None = None  # Of doctor's probes, which several checks share.

    @property
    def name(self) -> str:
        """The model's own name, which that of an Azure deployment is not."""
        return self.target.options.get("base_model") or self.target.spec

    @property
    def is_major_model(self) -> bool:
        """Claude, Gemini and GPT are known to read images and PDFs, so a refusal of those is our fault."""
        return bool(_MAJOR_MODEL.search(self.name))

    @property
    def dollars_left(self) -> float:
        return self.cap - (self.usage.usd or 0.0)

    def model(self, **settings: Any) -> "RecordedModel":
        plain = self._model()
        try:
            return RecordedModel(plain.replace(**settings) if settings else plain, self)
        except UsageError as error:
            raise CheckError(Outcome.UNSUPPORTED, str(error)) from None

    def budget(self, steps: int = STEPS) -> Budget:
        if self.dollars_left <= 0:
            raise self.over_cap()
        return Budget(steps=steps, usd=self.dollars_left)

    def agent(self, model: "RecordedModel | None" = None, **options: Any) -> Agent:
        return Agent(model or self.model(), budget=self.budget(), **{"store": ":memory:"} | options)

    async def ask(self, goal: str, model: "RecordedModel | None" = None, files: Any = (), **options: Any) -> Any:
        """The output of a new agent, which has to complete."""
        return self.output(await self.agent(model, **options).run(goal, files=files))

    def output(self, result: Result) -> Any:
        if result.status == "completed":
            return result.output
        if result.cause == "usd":
            raise self.over_cap()
        if result.cause == "price":
            raise self.no_price()
        if self.last_error:
            raise self.failure(self.last_error)
        raise CheckError(Outcome.MODEL, result.error or f"The run ended as {result.status}.")

    def failure(self, error: ModelError) -> CheckError:
        match error.kind:
            case "request":
                outcome = Outcome.REFUSED if self.last_request_was_sent else Outcome.UNSUPPORTED
            case "malformed" | "refusal":
                outcome = Outcome.MODEL
            case "auth" | "quota":
                outcome = Outcome.ERROR
                self.stopped = "The account cannot be used."
            case _:
                outcome = Outcome.ERROR
        return CheckError(outcome, str(error))

    def over_cap(self) -> CheckError:
        self.stopped = "The cap was reached."
        return CheckError(Outcome.ERROR, f"The next request could pass the cap of ${self.cap:g}. Raise it with --usd.")

    def no_price(self) -> CheckError:
        self.stopped = "The price is not known."
        advice = "After --model, give --price INPUT OUTPUT in dollars for a million tokens, or on Azure --base-model."
        return CheckError(Outcome.ERROR, f"The price is not known, so the cap cannot be kept. {advice}")

    def last_request(self) -> str:
        """Its body, as it was sent."""
        entries = map(json.loads, reversed(self.wire_log.read_text().splitlines()))
        return next(entry["body"] for entry in entries if "url" in entry)

    def start_check(self) -> None:
        self.replies = []
        self.errors = []
        self.last_error = None

    async def judge(self, check: Callable[["Trial"], Awaitable[str | None]]) -> Verdict:
        """Run a check. One that passes may return a note."""
        if self.stopped:
            return Verdict(Outcome.NOT_RUN, self.stopped)
        self.start_check()
        try:
            note = await check(self)
        except CheckError as error:
            return Verdict(error.outcome, str(error))
        except Exception as error:  # The other checks still have something to tell.
            return Verdict(Outcome.WRONG, describe_error(error))
        notes = [note, *(f"Passed after a refusal: {error}" for error in self.errors if error.kind == "request")]
        notes += [remark for reply in self.replies for remark in (*reply.repairs, *reply.warnings)]
        return Verdict(Outcome.OK, " ".join(dict.fromkeys(filter(None, notes))))

    def _model(self) -> Model:
        try:
            return Model(self.target.spec, wire_log=self.wire_log, **self.target.options)
        except UsageError as error:
            self.stopped = "The model cannot be set up."
            raise CheckError(Outcome.ERROR, str(error)) from None


class RecordedModel:
    """A model that reports each attempt to its trial."""

    def __init__(self, model: Model, trial: Trial) -> None:
        self._model = model
        self._trial = trial

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        recorder = _Recorder(listener, self._trial)
        logged = self._trial.wire_log.stat().st_size
        try:
            reply = await self._model.reply(request, recorder)
        except ModelError as error:
            recorder.record(error)
            self._trial.last_error = error
            raise
        finally:
            self._trial.last_request_was_sent = self._trial.wire_log.stat().st_size > logged
        self._trial.last_error = None
        self._trial.replies.append(reply)
        self._trial.usage += reply.usage
        return reply


class CappedModel(RecordedModel):
    """For requests that no agent makes, and so no `Budget` covers. Its `max_tokens` has to be set."""

    def replace(self, **changes: Any) -> "CappedModel":
        changes.pop("retries", None)  # A busy server says nothing about our requests.
        if "max_tokens" in self._trial.target.options:
            changes.pop("max_tokens", None)
        return CappedModel(self._model.replace(**changes), self._trial)

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        return await super().reply(request, _CapGuard(listener, self._trial, request))


class _ListenerProxy:
    def __init__(self, listener: Any, trial: Trial) -> None:
        self._listener = listener
        self._trial = trial

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listener, name)


class _Recorder(_ListenerProxy):
    async def failed(self, error: ModelError) -> None:
        self.record(error)
        await self._listener.failed(error)

    def record(self, error: ModelError) -> None:
        self._trial.errors.append(error)
        self._trial.usage += error.usage or Usage()


class _CapGuard(_ListenerProxy):
    def __init__(self, listener: ModelStreamHandler, trial: Trial, request: Request) -> None:
        super().__init__(listener, trial)
        self._prompt_tokens = len(repr(request))  # A token has a character at least.

    async def attempt(self, model: str, terms: ModelLimits = NO_LIMITS) -> int | None:
        worst = terms.usd(Usage(self._prompt_tokens, terms.max_tokens or 0))
        if worst is None:
            raise self._trial.no_price()
        if worst > self._trial.dollars_left:
            raise self._trial.over_cap()
        return await self._listener.attempt(model, terms)
