"""Finds a strategy by its name or object. Each is a preset of the same parts, not a new loop, and loads lazily."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, runtime_checkable

import msgspec

from tierline.core.context import REACT, Context, Strategy
from tierline.core.errors import UsageError
from tierline.core.tools import SupportsAsTool, Tool

_PRESETS = {
    "codeact": ("capabilities.code", "Code"),
    "plan": ("orchestration.strategies.plan", "Plan"),
    "research": ("orchestration.strategies.research", "Research"),
}
_TYPE_KEYWORDS = {"type", "$ref", "anyOf", "oneOf", "allOf"}  # A schema with none of these takes anything.
STRATEGY_NAMES = (REACT.name, *_PRESETS)


@runtime_checkable
class SupportsAsStrategy(Protocol):
    def as_strategy(self) -> Strategy: ...


StrategyLike = Strategy | SupportsAsStrategy | SupportsAsTool


def resolve_strategy(strategy: str | StrategyLike) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if isinstance(strategy, str):
        if (name := strategy.strip().lower()) not in STRATEGY_NAMES:
            raise UsageError(f"There is no strategy {strategy!r:.60}. The strategies are: {', '.join(STRATEGY_NAMES)}.")
        if name == REACT.name:
            return REACT
        module, preset = _PRESETS[name]
        strategy = getattr(import_module(f"tierline.{module}"), preset)()
    if isinstance(strategy, SupportsAsStrategy) and not isinstance(strategy, type):
        return strategy.as_strategy()
    if isinstance(strategy, SupportsAsTool) and (flow := strategy.as_tool()).effect == "composite":
        return _strategy_from_workflow(flow)
    raise UsageError(
        f"A strategy is one of {', '.join(STRATEGY_NAMES)}, a Graph, a function declared with @workflow, "
        "or Strategy(name, function)."
    )


def _strategy_from_workflow(flow: Tool) -> Strategy:
    arguments = _goal_parser(flow)

    async def work(ctx: Context, goal: str) -> object:
        return await flow.bind(arguments(goal)).run(ctx)

    return Strategy(
        flow.name,
        workflow=work,
        takes_messages=False,
        chart=flow.chart,
        aliases=flow.aliases,
        settings=flow.workflow_settings,
    )


def _goal_parser(flow: Tool) -> Callable[[str], dict[str, Any]]:
    """The goal is the workflow's one text argument. If it needs anything else, the goal gives them all, as JSON."""
    properties = flow.spec.parameters.get("properties", {})
    texts = [
        name for name, part in properties.items() if part.get("type") == "string" or not part.keys() & _TYPE_KEYWORDS
    ]
    needed = flow.spec.parameters.get("required") or texts
    if not properties or (len(needed) == 1 and needed[0] in texts):
        return lambda goal: dict.fromkeys(needed, goal)

    def from_json(goal: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(goal, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            raise UsageError(f"The goal of {flow.name} must be a JSON object with: {', '.join(properties)}.") from None

    return from_json
