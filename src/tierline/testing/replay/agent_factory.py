"""Configures the current agent for each replayed attempt.

The exported file says how the agent was run, and never which code to import.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import msgspec

from tierline.coding.agent_setup import AgentSetup
from tierline.coding.output_schema import with_output_schema
from tierline.coding.project import CodingProject
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.foundation.models.model import provider_of
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.orchestration.agent import Agent
from tierline.orchestration.strategies import resolve_strategy
from tierline.testing.replay.recording import SessionRecording


@dataclass(frozen=True)
class ReplayAgentSetup:
    agent: AgentSpec
    budget: Budget
    folder: str | None = None


ReplayAgentFactory = Callable[[dict[str, str]], ReplayAgentSetup]


def factory_from_agent(agent: Agent, strategy: str | None = None) -> ReplayAgentFactory:
    def factory(origin: dict[str, str]) -> ReplayAgentSetup:
        spec = agent.spec
        if "writes" in origin:  # A command ran it.
            mode = cast(PermissionMode, origin.get("mode", "ask"))
            spec = replace(spec, policy=PermissionModePolicy(agent.policy, mode))
        if named := strategy or origin.get("strategy"):
            spec = replace(spec, strategy=resolve_strategy(named))
        return ReplayAgentSetup(with_output_schema(spec, origin), agent.budget)

    return factory


def factory_from_project(project: CodingProject, recording: SessionRecording) -> ReplayAgentFactory:
    """The agent of the current folder, with the model, mode and strategy that the session had."""

    @cache
    def setup(settings: frozenset[tuple[str, str]]) -> tuple[AgentSetup, PermissionMode]:
        origin = dict(settings)
        chosen = replace(
            project,
            model=origin["model"],
            strategy=project.strategy or origin.get("strategy"),
            allow=_recorded_rules(origin.get("allow", "[]")),
            attended="attended" in origin,
            is_served="served" in origin,
            for_replay=True,
            is_version_1="version" not in origin,
        )
        recorded = {name: value for name, value in settings if name in ("sandbox", "add_dirs", "effort")}
        with placeholder_api_keys(recording):
            found = chosen.start(InMemoryStore(), recorded)
        return found, found.permissions.mode

    def factory(origin: dict[str, str]) -> ReplayAgentSetup:
        if "client" in origin:
            raise UsageError(
                f"Session {recording.session} is one call of an MCP client, and has no agent to replay. "
                "To try a policy on that call: tierline policy explain CALL"
            )
        if "folder" not in origin:
            raise UsageError(f"An agent written in Python ran {recording.session}. Name it with --agent MODULE:NAME.")
        found, default_mode = setup(frozenset(item for item in origin.items() if item[0] not in ("mode", "yes")))
        found.automatic.yes = "yes" in origin
        found.permissions.mode = cast(PermissionMode, origin.get("mode", default_mode))
        return ReplayAgentSetup(with_output_schema(found.agent, origin), found.budget, str(project.folder))

    for attempt in recording.attempts:  # Now, since it may ask for trust.
        factory(attempt.origin)
    return factory


def _recorded_rules(text: str) -> tuple[str, ...]:
    try:
        return msgspec.json.decode(text, type=tuple[str, ...])
    except msgspec.DecodeError:
        raise UsageError(f"The session's record of --allow is damaged: {text!r:.80}") from None


@contextmanager
def placeholder_api_keys(recording: SessionRecording | None = None) -> Iterator[None]:
    """While an agent is made, no provider lacks a key, and the usual model is the one that the session had."""
    entries = ProviderCatalogue().entries
    wanted = {entry.key_names[0]: "no-key-in-a-replay" for entry in entries.values() if entry.key_names}
    model = recording.model if recording else None
    wanted["TIERLINE_MODEL"] = model if model and provider_of(model) in entries else "local"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
