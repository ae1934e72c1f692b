"""The options of the commands that host agents, and the hub built from them. It serves what `run` would use."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from tierline.channels.cli.options import (
    CommandFlags,
    budget_options,
    combine_options,
    fallback_option,
    model_options,
    permission_options,
    store_option,
    strategy_option,
    temporal_options,
)
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.hub import Hub, ServedAgent
from tierline.channels.hub.notification import QuestionCallback
from tierline.coding.agent_setup import AgentSetup
from tierline.coding.session import CodingSession
from tierline.config.imports import load_object
from tierline.core.errors import UsageError
from tierline.governance.budget import Budget
from tierline.orchestration.run_request import RunRequest

hosted_options: Callable[[Callable[..., Any]], Callable[..., Any]] = combine_options(
    click.option("--agent", "agents", metavar="MODULE:NAME", multiple=True, help="An Agent in Python. Repeatable."),
    click.option("--deps-for", metavar="MODULE:NAME", help="A function from a session to its deps."),
    click.option("--model-for", metavar="MODULE:NAME", help="A function from a session to its model."),
    click.option("--budget-for", metavar="MODULE:NAME", help="A function from a session to its budget."),
    strategy_option,
    model_options,
    permission_options,
    fallback_option,
    budget_options,
    store_option,
    temporal_options,
    click.option(
        "--drain", type=click.FloatRange(0), default=25, metavar="SECONDS", help="The time that runs get at shutdown."
    ),
    click.option("--flowgram", is_flag=True, help="Also run the documents of the FlowGram editor, as tasks."),
    click.option(
        "--flowgram-host", "reach", metavar="HOST[:PORT]", multiple=True, help="One that they may reach. Repeatable."
    ),
)
webhook_option = click.option(
    "--webhook", metavar="URL", help="Post each question that waits there, signed with $TIERLINE_WEBHOOK_SECRET."
)


def open_hub(
    agents: tuple[str, ...],
    drain: float,
    flowgram: bool,
    reach: tuple[str, ...],
    webhook: str | None = None,
    deps_for: str | None = None,
    model_for: str | None = None,
    budget_for: str | None = None,
    **given: Any,
) -> Hub:
    """Takes the values of `hosted_options` and `webhook_option`."""
    if reach and not flowgram:
        raise UsageError("--flowgram-host has no effect by itself. Add --flowgram.")
    on_question = None if webhook is None else _webhook_callback(webhook)
    screen = ConsoleScreen()
    per_agent = [CommandFlags(agent=agent, **given) for agent in agents or (None,)]
    logging.getLogger("tierline.warnings").addHandler(_ScreenWarningHandler(screen))
    first = per_agent[0]  # All share its store.
    served = []
    for flags in per_agent:
        with redirect_stdout(sys.stderr):
            setup = replace(flags.project(screen), is_served=True).start(first.session_store, {})
        for notice in CodingSession(setup, "none").notices:
            screen.problem("warning", notice)
        build_request = partial(_build_run_request, setup, flags.budget(setup.budget) or setup.budget)
        served.append(ServedAgent(build_request, flags.python_agent.description if flags.python_agent else ""))
        if served[-1].spec.needs_deps and not (deps_for or first.temporal):
            raise UsageError(
                f"The agent {served[-1].name} has a deps_type. Name the function that gives a session its deps, with "
                "--deps-for MODULE:NAME."
            )
    hub = Hub(
        served,
        deps_for=_load_function("--deps-for", deps_for),
        model_for=_load_function("--model-for", model_for),
        budget_for=_load_function("--budget-for", budget_for),
        drain=drain,
        temporal=first.temporal,
        queue=first.queue,
        on_question=on_question,
    )
    if flowgram:
        from tierline.channels.flowgram import add_flowgram

        add_flowgram(hub, reach)
    return hub


def _load_function(flag: str, reference: str | None) -> Callable[..., Any] | None:
    if reference is None:
        return None
    with redirect_stdout(sys.stderr):
        function: object = load_object(reference, Path.cwd())
    if not callable(function):
        raise UsageError(f"{reference} is a {type(function).__name__}, and {flag} needs a function of the session.")
    return function


def _webhook_callback(url: str) -> QuestionCallback:
    from tierline.channels.hub.webhook import SECRET_VARIABLE, QuestionWebhook

    return QuestionWebhook(url, os.environ.get(SECRET_VARIABLE, "")).post


def _build_run_request(setup: AgentSetup, budget: Budget, session: str) -> RunRequest:
    return replace(setup.run_request(session), budget=budget)


class _ScreenWarningHandler(logging.Handler):
    """No screen follows a hosted run, and its warnings may quote a model or a server."""

    def __init__(self, screen: ConsoleScreen) -> None:
        super().__init__()
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        self._screen.problem("warning", record.getMessage())
