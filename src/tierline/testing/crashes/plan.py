"""What a crash test was given, and what sets one of its trials apart from the others."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tierline.core.errors import UsageError
from tierline.core.json_values import checked_name, checked_text
from tierline.core.messages import ModelBackend
from tierline.core.results import Question
from tierline.orchestration.agent import Agent

NO_FAULT = "no fault"
_FAULT_PREFIXES = ("crash before ", "crash after ", "lose the reply of ")
_DEPLOY_SUFFIX = ", then deploy"

TrialVariant = Literal["early signals", "a message in a pause", "an early message"]


@dataclass(frozen=True)
class CrashTestOptions:
    make_agent: Callable[[], Agent | Awaitable[Agent]]
    goal: str
    start: dict[str, Any]  # The arguments of `Session.run` that a resume does not take again.
    deps: Any
    model: ModelBackend | str | None
    answer: Callable[[Question], Any] | None
    effects: Callable[[], Any] | None
    signals: Mapping[str, object] | Callable[[str], object] | None
    message: str | None
    undo: bool
    deploy: Callable[[], Agent | Awaitable[Agent]] | None

    def __post_init__(self) -> None:
        if not callable(self.make_agent):
            raise UsageError("crash_test takes a function that builds the agent, such as `lambda: agent`.")
        for name, function in (("answer", self.answer), ("effects", self.effects), ("deploy", self.deploy)):
            if not (function is None or callable(function)):
                raise UsageError(f"{name}= takes a function, not {function!r:.60}.")
        if isinstance(self.signals, Mapping):
            for name in self.signals:
                checked_name(name, "A name in signals=")
        elif not (self.signals is None or callable(self.signals)):
            raise UsageError(f'signals= takes a function, or a dict such as {{"paid:*": 5}}, not {self.signals!r:.60}.')
        if self.message is not None:
            checked_text(self.message, "The message")


@dataclass(frozen=True)
class TrialPlan:
    fault: str = NO_FAULT
    variant: TrialVariant | None = None
    deploys: bool = False  # Whether the next version takes over after the fault or, with none, from the start.

    def __str__(self) -> str:
        variant = f", with {self.variant}" if self.variant else ""
        return self.fault + variant + (_DEPLOY_SUFFIX if self.deploys else "")

    @staticmethod
    def parse(name: str) -> "TrialPlan":
        rest = name.removesuffix(_DEPLOY_SUFFIX)
        variant = next((each for each in get_args(TrialVariant) if rest.endswith(f", with {each}")), None)
        fault = rest.removesuffix(f", with {variant}")
        if fault != NO_FAULT and not fault.startswith(_FAULT_PREFIXES):
            raise UsageError(f"There is no trial {name!r:.200}. Give the `trial` of a failure.")
        return TrialPlan(fault, variant, name.endswith(_DEPLOY_SUFFIX))
