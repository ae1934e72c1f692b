"""`ProjectOptions`: what a command or an editor names about a project, and the model that follows from it."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from tierline.capabilities.shell import SandboxKind
from tierline.coding.missing_model import MissingModel
from tierline.config.tierline_toml import CONFIG_FILE_NAME, MCPServerTable, ProjectConfig
from tierline.core.messages import ModelBackend
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.models.model import Model, provider_of
from tierline.governance.policy.modes import PermissionMode
from tierline.orchestration.agent import Agent


@dataclass(frozen=True)
class ProjectOptions:
    """`consent` is asked about a folder that is not trusted, with the settings that need it."""

    consent: Callable[[Path, list[str]], bool]
    model: str | None = None
    base_url: str | None = None
    config: Path | None = None
    agent: Agent | None = None
    strategy: str | None = None
    fallback: tuple[str, ...] = ()
    wire_log: str | None = None
    warn: Callable[[str], object] = logging.getLogger("tierline.warnings").warning
    folder: Path = field(default_factory=Path.cwd)
    mode: PermissionMode | None = None
    sandbox: SandboxKind | None = None
    servers: Mapping[str, MCPServerTable] = field(default_factory=dict)  # The user's own, so they need no trust.
    allow: tuple[str, ...] = ()  # Rules that a flag adds to the policy's.
    add_dirs: tuple[Path, ...] = ()  # Absolute.
    effort: str | None = None  # Of the model's reasoning.
    attended: bool = False  # Whether a person is there to answer.
    is_served: bool = False  # Served or evaluated, so that it must not depend on how its user set up other programs.
    for_replay: bool = False  # Nothing may then be started, and no hook runs.
    is_version_1: bool = False  # The agent of a session from before `AGENT_VERSION`: the folder's own files alone.
    needs_model: bool = True  # If not, one that cannot be set up fails only the call that turns to it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(os.path.realpath(self.folder)))  # Trust and sessions go by this path.

    @property
    def file(self) -> Path | None:
        default = self.folder / CONFIG_FILE_NAME
        return self.config or (default if default.exists() else None)

    def other_model(self, first: ModelBackend, spec: str, config: ProjectConfig | None) -> Model:
        """The model to go on with in place of the first one, whose server only a model of its provider gets."""
        if isinstance(first, Model) and provider_of(spec) == provider_of(first.name):
            return first.replace(spec, **self._effort_setting())
        config = config if config and config.model else ProjectConfig(providers=config.providers if config else {})
        return replace(self, base_url=None)._build_model(spec, config.base_url, config, {})

    def model_origin(
        self, model: Model | MissingModel, config: ProjectConfig | None, recorded: dict[str, str]
    ) -> dict[str, str]:
        # A provider of the file's own is looked up again each time, or its new key could go to its old server.
        own = config and provider_of(model.name) in map(str.lower, config.providers)
        named = self.base_url or (config and config.base_url) or recorded.get("base_url")
        return {"model": model.name, "base_url": (model.base_url or "") if named or not own else ""}

    def _build_model(
        self, spec: str | None, configured_url: str | None, config: ProjectConfig, recorded: dict[str, str]
    ) -> Model:
        provider = provider_of(spec or "")
        # A URL and settings go with the provider that they were given for, so no key reaches another's server.
        is_other_provider = config.model and provider != provider_of(config.model)
        if is_other_provider or provider == "local":
            configured_url = None
        recorded_url = recorded.get("base_url") if provider == provider_of(recorded.get("model", "-")) else None
        settings = {} if is_other_provider else msgspec.to_builtins(config.model_settings)
        if config.model not in (None, spec):  # These are facts about one model.
            settings |= {"price": None, "window": None, "base_model": None}
        if configured_url:  # Only the personal file or a trusted one still has it here.
            stored_keys.allow_server(configured_url)
        return Model(
            spec,
            base_url=self.base_url or configured_url or recorded_url,
            fallback=self._fallback_models(recorded) or config.fallback,
            wire_log=self.wire_log,
            providers=config.providers,
            **settings | self._effort_setting(),
        )

    def _effort_setting(self) -> dict[str, Any]:
        return {"reasoning": self.effort} if self.effort else {}

    def _fallback_models(self, recorded: dict[str, str]) -> tuple[str, ...]:
        return self.fallback or tuple(recorded.get("fallback", "").split())
