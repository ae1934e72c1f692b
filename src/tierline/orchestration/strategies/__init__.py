"""Strategies are presets of the same parts, and none is a new loop. Each is loaded only when it is named."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, runtime_checkable

import msgspec

from tierline.core.context import REACT, Context, Strategy
from tierline.core.errors import UsageError
from tierline.core.tools import Adaptable, Tool

_PRESETS = {
    "codeact": ("capabilities.code", "Code"),
    "plan": ("orchestration.strategies.plan", "Plan"),
    "research": ("orchestration.strategies.research", "Research"),
}
_TYPING = {"type", "$ref", "anyOf", "oneOf", "allOf"}  # A schema with none of these takes anything.
NAMES = (REACT.name, *_PRESETS)


@runtime_checkable
class Preset(Protocol):
    def as_strategy(self) -> Strategy: ...


StrategyLike = Preset | Adaptable


def find(strategy: str | StrategyLike) -> Strategy:
    if isinstance(strategy, str):
        if (name := strategy.strip().lower()) not in NAMES:
            raise UsageError(f"There is no strategy {strategy!r:.60}. The strategies are: {', '.join(NAMES)}.")
        if name == REACT.name:
            return REACT
        module, preset = _PRESETS[name]
        strategy = getattr(import_module(f"tierline.{module}"), preset)()
    if isinstance(strategy, Preset) and not isinstance(strategy, type):
        return strategy.as_strategy()
    if isinstance(strategy, Adaptable) and (flow := strategy.as_tool()).effect == "composite":
        return _of_workflow(flow)
    raise UsageError(f"A strategy is one of {', '.join(NAMES)}, a Graph, or a function declared with @workflow.")


def _of_workflow(flow: Tool) -> Strategy:
    arguments = _reader(flow)

    async def work(ctx: Context, goal: str) -> object:
        return await flow.bind(arguments(goal)).run(ctx)

    return Strategy(flow.name, workflow=work, converses=False, chart=flow.chart)


def _reader(flow: Tool) -> Callable[[str], dict[str, Any]]:
    """The goal is the workflow's one text argument. If it needs anything else, the goal gives them all, as JSON."""
    properties = flow.spec.parameters.get("properties", {})
    texts = [name for name, part in properties.items() if part.get("type") == "string" or not part.keys() & _TYPING]
    needed = flow.spec.parameters.get("required") or texts
    if not properties or (len(needed) == 1 and needed[0] in texts):
        return lambda goal: dict.fromkeys(needed, goal)

    def from_json(goal: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(goal, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            raise UsageError(f"The goal of {flow.name} must be a JSON object with: {', '.join(properties)}.") from None

    return from_json
