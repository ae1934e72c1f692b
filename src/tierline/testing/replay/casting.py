"""Today's agent, as each stretch is to meet it. The file says how it was run, and never which code to import."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

from tierline.config.project import Project
from tierline.config.setup import Setup
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.foundation.models.catalogue import Catalogue
from tierline.foundation.models.model import provider_of
from tierline.foundation.stores.memory import MemoryStore
from tierline.governance.budget import Budget
from tierline.governance.modes import Mode, Permissions
from tierline.orchestration.agent import Agent
from tierline.orchestration.strategies import find
from tierline.testing.replay.recording import Recording


@dataclass(frozen=True)
class Role:
    agent: AgentSpec
    budget: Budget
    folder: str | None = None


Casting = Callable[[dict[str, str]], Role]


def from_code(agent: Agent, strategy: str | None = None) -> Casting:
    def role(origin: dict[str, str]) -> Role:
        spec = agent.spec
        if "writes" in origin:  # A command ran it.
            spec = replace(spec, policy=Permissions(agent.policy, cast(Mode, origin.get("mode", "ask"))))
        if named := strategy or origin.get("strategy"):
            spec = replace(spec, strategy=find(named))
        return Role(spec, agent.budget)

    return role


def from_folder(project: Project, recording: Recording) -> Casting:
    """The agent of the current folder, with the model, mode and strategy that the session had."""

    @cache
    def setup(model: str, strategy: str | None, sandbox: str | None) -> tuple[Setup, Mode]:
        chosen = replace(project, model=model, strategy=project.strategy or strategy)
        with keyless(recording):
            found = chosen.start(MemoryStore(), {"sandbox": sandbox} if sandbox else {})
        return found, found.permissions.mode

    def role(origin: dict[str, str]) -> Role:
        if "client" in origin:
            raise UsageError(
                f"Session {recording.session} is one call of an MCP client, and has no agent to replay. "
                "To try a policy on that call: tierline policy explain CALL"
            )
        if "folder" not in origin:
            raise UsageError(f"An agent written in Python ran {recording.session}. Name it with --agent MODULE:NAME.")
        found, usual = setup(origin["model"], origin.get("strategy"), origin.get("sandbox"))
        found.permissions.mode = cast(Mode, origin.get("mode", usual))
        return Role(found.agent, found.budget, str(project.folder))

    for stretch in recording.stretches:  # Now, since it may ask for trust.
        role(stretch.origin)
    return role


@contextmanager
def keyless(recording: Recording) -> Iterator[None]:
    """While an agent is made, no provider lacks a key, and the usual model is the one that the session had."""
    entries = Catalogue().entries
    wanted = {entry.key_names[0]: "no-key-in-a-replay" for entry in entries.values() if entry.key_names}
    known = recording.model and provider_of(recording.model) in entries
    wanted["TIERLINE_MODEL"] = recording.model if known and recording.model else "local"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
