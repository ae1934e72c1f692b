"""The options that several commands share, and `CommandFlags`, which turns them into a store and a project."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from tierline.capabilities.shell import SandboxKind
from tierline.channels.common.questions import ask_for_trust
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.temporal import DEFAULT_TASK_QUEUE
from tierline.coding.project import CodingProject, choose_store, load_agent
from tierline.coding.session_names import SessionNames
from tierline.core.errors import UsageError
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.core.tenants import checked_tenant
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.models.settings import ReasoningEffort
from tierline.foundation.stores.postgres.url import PostgresURL, is_postgres_url
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PERMISSION_MODES, PermissionMode
from tierline.orchestration.agent import Agent
from tierline.orchestration.sync import block_on

F = TypeVar("F", bound=Callable[..., Any])
BUDGET_FLAGS = ("steps", "tokens", "usd", "seconds")  # Those of a budget that have a flag.
NO_TEMPORAL_MESSAGE = "Name the Temporal server with --temporal HOST:PORT. To try it on this machine: tierline cluster"

sessions_argument = click.argument("session", nargs=-1)
access_option = click.option("--access", metavar="FILE", help="Tokens and OIDC. By default a file among your data.")
store_option = click.option(
    "--store", metavar="PATH", help="A file or a postgresql:// URL. By default $TIERLINE_STORE, or this folder's own."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")
by_option = click.option("--by", metavar="NAME", help="Who is acting, for the record. By default your login name.")
tenant_option = click.option(
    "--tenant",
    metavar="NAME",
    callback=lambda ctx, parameter, value: checked_tenant(value),
    help="Reach only this tenant's sessions.",
)
role_option = click.option(
    "--role", "roles", metavar="ROLE", multiple=True, help="A role that you have, for policy. Repeatable."
)
fallback_option = click.option(
    "--fallback", metavar="SPEC", multiple=True, help="A model to try if that one fails. Repeatable."
)
strategy_option = click.option(
    "--strategy", metavar="NAME", help="How the agent works: react (the default), codeact, plan or research."
)


def combine_options(*options: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _existing_folder(name: str) -> Path:
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    if not (name and folder.is_dir()):
        raise click.BadParameter(f"There is no folder {name!r}.")
    return folder


config_option = click.option("--config", metavar="FILE", help="Use and trust this file, in place of ./tierline.toml.")
model_options = combine_options(
    click.option("--model", metavar="SPEC", help="PROVIDER:NAME, or local. `tierline models` lists the providers."),
    click.option("--base-url", metavar="URL", help="The server, such as http://127.0.0.1:8080/v1."),
    click.option("--wire-log", metavar="FILE", help="Add each raw request and response to this file, without keys."),
    config_option,
)
permission_options = combine_options(
    click.option(
        "--mode", type=click.Choice(list(PERMISSION_MODES)), help="How much may happen unasked. By default ask."
    ),
    click.option(
        "--sandbox",
        type=click.Choice(get_args(SandboxKind)),
        help="What commands can change. By default workspace-write.",
    ),
    click.option(
        "--allow", metavar="RULE", multiple=True, help="Run such calls unasked, as in 'shell(pytest *)'. Repeatable."
    ),
    click.option(
        "--add-dir",
        "add_dirs",
        metavar="FOLDER",
        multiple=True,
        type=click.Path(file_okay=False, readable=False),
        callback=lambda ctx, parameter, names: tuple(map(_existing_folder, names)),
        help="Another folder that the agent may work in. Repeatable.",
    ),
    click.option("--effort", type=click.Choice(get_args(ReasoningEffort)), help="How much the model reasons."),
)
temporal_options = combine_options(
    click.option("--temporal", envvar="TIERLINE_TEMPORAL", metavar="HOST:PORT", help="The server of a fleet."),
    click.option(
        "--queue", envvar="TIERLINE_QUEUE", default=DEFAULT_TASK_QUEUE, metavar="NAME", help="The fleet's name there."
    ),
)
budget_options = combine_options(
    click.option("--steps", type=int, help="The run's limit of model requests."),
    click.option("--tokens", type=int, help="The run's limit of tokens."),
    click.option("--usd", type=float, help="The run's limit of dollars."),
    click.option("--seconds", type=float, help="The run's limit of time."),
)
agent_option = click.option("--agent", metavar="MODULE:NAME", help="Run an Agent written in Python.")
run_options = combine_options(
    model_options,
    permission_options,
    fallback_option,
    agent_option,
    budget_options,
    click.option("--yes", "-y", is_flag=True, help="Approve what policy would ask about."),
    store_option,
    json_option,
    click.option(
        "--output-format",
        type=click.Choice(["text", "json", "stream-json"]),
        help="json is --json. stream-json prints each event as a line of JSON, and then the result.",
    ),
)


@dataclass
class CommandFlags:
    store: str | None = None
    model: str | None = None
    base_url: str | None = None
    fallback: tuple[str, ...] = ()
    wire_log: str | None = None
    config: str | None = None
    agent: str | None = None
    strategy: str | None = None
    mode: PermissionMode | None = None
    sandbox: SandboxKind | None = None
    allow: tuple[str, ...] = ()
    add_dirs: tuple[Path, ...] = ()
    effort: ReasoningEffort | None = None
    steps: int | None = None
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None
    yes: bool = False
    as_json: bool = False
    temporal: str | None = None
    queue: str = DEFAULT_TASK_QUEUE
    tenant: str | None = None
    output_format: str | None = None

    def __post_init__(self) -> None:
        if self.as_json and self.output_format == "text":
            raise UsageError("Give --json or --output-format text, but not both.")
        self.as_json = self.as_json or self.output_format in ("json", "stream-json")

    def print_json_result(self, screen: ConsoleScreen, result: Result) -> None:
        screen.json({"type": "result"} | result.to_dict() if self.output_format == "stream-json" else result.to_dict())

    @cached_property
    def python_agent(self) -> Agent | None:
        with redirect_stdout(sys.stderr):
            return load_agent(self.agent) if self.agent else None

    @cached_property
    def session_store(self) -> Store:
        return choose_store(self.store, self.python_agent)

    def existing_store(self) -> Store:
        """The store, for a command that would have nothing to do in a new one."""
        if isinstance(self.session_store, SqliteStore) and not self.session_store.path.exists():
            if self.store:
                raise UsageError(f"There is no store at {self.session_store.path}. Check --store.")
            return choose_store(":memory:", None)
        return self.session_store

    def session_id(self, id_or_name: str) -> str:
        """Text that is no session's name comes back as it is."""
        return block_on(SessionNames(self.session_store).resolve(id_or_name))

    def session_ids(self, ids_or_names: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(self.session_id, ids_or_names))

    def project(self, screen: ConsoleScreen, *, attended: bool = False) -> CodingProject:
        """`attended` says that a person can answer the run's questions."""
        if self.base_url:
            stored_keys.allow_server(self.base_url)
        config = Path(os.path.expanduser(self.config)).absolute() if self.config else None
        return CodingProject(
            partial(ask_for_trust, screen),
            model=self.model,
            base_url=self.base_url,
            config=config,
            agent=self.python_agent,
            strategy=self.strategy,
            fallback=self.fallback,
            wire_log=self.wire_log,
            warn=partial(screen.problem, "warning"),
            mode=self.mode,
            sandbox=self.sandbox,
            allow=self.allow,
            add_dirs=self.add_dirs,
            effort=self.effort,
            attended=attended,
        )

    def budget(self, current: Budget) -> Budget | None:
        """The current budget with the limits that were given, or None if none was."""
        given = {name: value for name in BUDGET_FLAGS if (value := getattr(self, name)) is not None}
        return replace(current, **given) if given else None

    def command(self, *words: str, with_agent: bool = True) -> str:
        """A command for this store and agent, ready to paste. It leaves a URL's password to $PGPASSWORD."""
        line = ["tierline", *words]
        if self.store and isinstance(self.session_store, SqliteStore):
            line += ["--store", str(self.session_store.path)]
        elif self.store and is_postgres_url(self.store) and self.store != os.environ.get("TIERLINE_STORE"):
            line += ["--store", str(PostgresURL(self.store))]
        if self.temporal:
            line += ["--temporal", self.temporal]
            if self.queue != DEFAULT_TASK_QUEUE:
                line += ["--queue", self.queue]
        if self.agent and with_agent:
            line += ["--agent", self.agent]
        if with_agent:
            line += [word for rule in self.allow for word in ("--allow", rule)]
            line += [word for folder in self.add_dirs for word in ("--add-dir", str(folder))]
            line += ["--effort", self.effort] if self.effort else []
        return shlex.join(line)
