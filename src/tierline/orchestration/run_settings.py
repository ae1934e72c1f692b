"""Checks what a program gives to one run: its model, its budget, and the history and values that it starts from."""

from collections.abc import Mapping, Sequence
from typing import Any

from tierline.capabilities.builtin.handoff import handoff_tool_name
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.events import Event, HistoryImported, ValueRecorded
from tierline.core.history import History, read_history
from tierline.core.json_values import checked_json_value, checked_name
from tierline.core.messages import Message, ModelBackend, ToolMessage
from tierline.foundation.models.model import Model
from tierline.governance.budget import Budget


def checked_model(model: ModelBackend | str | None) -> ModelBackend | None:
    if isinstance(model, str):
        return Model(model)
    if model is not None and (isinstance(model, type) or not hasattr(model, "reply")):
        kind = model if isinstance(model, type) else f"a {type(model).__name__}"  # Its value may hold a key.
        raise TypeError(f"model must be a Model, its spec, or an instance of a model backend, not {kind}.")
    return model


def checked_budget(budget: Budget | None) -> Budget | None:
    if not isinstance(budget, Budget | None):
        raise TypeError(f"budget must be a Budget, not a {type(budget).__name__}.")
    return budget


def given_settings(**settings: object) -> dict[str, Any]:
    """Those that are not None, to pass on to a method that need not know the rest."""
    return {name: value for name, value in settings.items() if value is not None}


def seed_events(agent: AgentSpec, history: History | None, values: Mapping[str, object] | None) -> list[Event]:
    """An agent of the history that is no longer in the team leaves the conversation to the first, as in a journal."""
    events: list[Event] = []
    if history is not None:
        messages, holder = read_history(history)
        if messages:
            holder = holder if holder in agent.team else None
            events.append(HistoryImported(tuple(messages), holder, _first_untrusted_tool(agent, messages)))
    if not isinstance(values, Mapping | None):
        raise UsageError(f"values must be a dict of names and JSON values, not {values!r:.60}.")
    for name, value in (values or {}).items():
        events.append(ValueRecorded(checked_json_value(value, "The value"), checked_name(name, "A value's name")))
    return events


def _first_untrusted_tool(agent: AgentSpec, messages: Sequence[Message]) -> str | None:
    """A history does not say what its tools had read. Only the team's own plain tools are known by their labels."""
    own = [tool for member in agent.team.values() for tool in member.tools]
    doubtful = {tool.name for tool in own if tool.effect == "composite" or "untrusted" in tool.labels}
    trusted = {*(tool.name for tool in own), *map(handoff_tool_name, agent.team)} - doubtful
    return next((one.name for one in messages if isinstance(one, ToolMessage) and one.name not in trusted), None)
