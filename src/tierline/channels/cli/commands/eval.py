"""`tierline eval`: runs a file of evaluation cases and reports the results.

All input is checked before the first case, since a run may take hours.
"""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from tierline.channels.cli.options import (
    CommandFlags,
    fallback_option,
    json_option,
    model_options,
    permission_options,
    role_option,
    store_option,
    strategy_option,
)
from tierline.channels.common.format import format_duration
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.config.imports import load_object
from tierline.core.errors import UsageError
from tierline.core.json_values import checked_roles
from tierline.foundation.models.model import Model
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.system.dirs import user_data_dir
from tierline.governance.budget import Budget
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.sync import block_on

if TYPE_CHECKING:
    from tierline.testing.evals.cases import EvalCase
    from tierline.testing.evals.results import EvalAttempt, EvalReport
    from tierline.testing.evals.runner import EvalRunner

_FILE_TYPE = click.Path(dir_okay=False, path_type=Path)
_VERDICT_STYLES = {"passed": "green", "failed": "red", "error": "yellow"}


@click.command("eval")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--only", metavar="NAME", multiple=True, help="Run only this case. * is a wildcard. Repeatable.")
@click.option("--repeat", type=click.IntRange(1, 1000), default=1, help="Attempts at each case. By default 1.")
@click.option("--jobs", "-j", type=click.IntRange(1, 64), default=4, help="Attempts at once. By default 4.")
@click.option("--results", type=_FILE_TYPE, help="Add each result to this file, as a line of JSON.")
@click.option("--resume", is_flag=True, help="Keep what --results already has, and run the rest.")
@click.option("--baseline", type=_FILE_TYPE, help="Earlier results. Only what is worse than those then fails the run.")
@click.option("--junit", type=_FILE_TYPE, help="Write a JUnit report to this file.")
@click.option("--judge", metavar="SPEC", help="The model that judges. By default the agent's own.")
@model_options
@permission_options
@fallback_option
@click.option("--agent", metavar="MODULE:NAME", help="An Agent, or a function from a case's folder to one.")
@click.option("--deps", metavar="MODULE:NAME", help="The object that every attempt has as its deps.")
@click.option("--deps-for", metavar="MODULE:NAME", help="A function from a case to the deps of an attempt.")
@strategy_option
@click.option("--steps", type=int, help="Each attempt's limit of model requests.")
@click.option("--tokens", type=int, help="Each attempt's limit of tokens.")
@click.option("--usd", type=float, help="Each attempt's limit of dollars.")
@click.option("--seconds", type=float, help="Each attempt's limit of time.")
@role_option
@store_option
@json_option
def evaluate(
    file: Path,
    only: tuple[str, ...],
    repeat: int,
    jobs: int,
    resume: bool,
    baseline: Path | None,
    junit: Path | None,
    judge: str | None,
    **given: Any,
) -> int:
    """Run a FILE of cases, and check what the agent did in each."""
    from tierline.testing.evals import cases, reports, results

    named = given.pop("results")
    roles = checked_roles(given.pop("roles"))
    references = {name: given.pop(name) for name in ("deps", "deps_for")}
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    chosen = cases.select_cases(cases.read_cases(file), only, repeat)
    before = results.read_results(baseline) if baseline else None
    if before is not None and not {attempt.case for attempt in before} & {case.name for case in chosen}:
        raise UsageError(f"{baseline} has none of these cases. Name the results of the same file.")
    if junit:
        if junit.resolve() in [other.resolve() for other in (file, named, baseline) if other]:
            raise UsageError(f"The JUnit report would replace {junit}. Name another file.")
        _touch(junit)
    with redirect_stdout(sys.stderr):  # What a tool prints is no part of the report.
        flags, runner = _build_runner(screen, flags, chosen, judge, roles, references)
        path = _results_file(named, resume)
        wanted = [(case, number) for number in range(1, repeat + 1) for case in chosen]
        try:
            finished = _run_attempts(screen, runner, wanted, jobs, path)
        except KeyboardInterrupt:
            screen.line(f"Interrupted. To go on, give the same command with: --results {path} --resume")
            return 130
    report = reports.build_report([finished[case.name, number] for case, number in wanted], before)
    if junit:
        junit.write_bytes(reports.to_junit_xml(file.stem, report.attempts))
    _show_failures(screen, flags, report)
    if flags.as_json:
        screen.json(msgspec.to_builtins(report))
    else:
        _show_table(screen, report)
    return 0 if reports.is_acceptable(report) else 1


def _build_runner(
    screen: ConsoleScreen,
    flags: CommandFlags,
    cases: list[EvalCase],
    judge: str | None,
    roles: tuple[str, ...],
    references: dict[str, str | None],
) -> tuple[CommandFlags, EvalRunner]:
    """`references` name the runner's `deps` and `deps_for`."""
    from tierline.testing.evals.agent_factory import make_agent_factory
    from tierline.testing.evals.runner import EvalRunner

    flags.budget(Budget())
    target = load_object(flags.agent, Path.cwd()) if flags.agent else None
    loaded = {name: load_object(reference, Path.cwd()) for name, reference in references.items() if reference}
    # A server's port may be another after a restart, and the rest has no bearing on a result.
    settings = asdict(replace(flags, base_url=None, store=None, wire_log=None, as_json=False))
    settings = {
        name: value for name, value in (settings | {"judge": judge, "roles": roles} | references).items() if value
    }
    flags = replace(flags, agent=None)  # So its sessions go where `tierline log` looks, whatever store it names.
    project = replace(flags.project(screen), is_served=True)
    agent_factory = make_agent_factory(
        project, flags.session_store, target, needs_files=any(case.files or case.leaves for case in cases)
    )
    model = Model(judge, providers=project.settings().providers) if judge else None
    return flags, EvalRunner(agent_factory, settings, flags.budget, model, roles, **loaded)


def _results_file(named: Path | None, resume: bool) -> Path:
    if resume and not named:
        raise UsageError("--resume needs --results, with the file of the run that was interrupted.")
    if named and not resume and named.exists() and named.stat().st_size:
        raise UsageError(f"{named} is not empty. Go on from it with --resume, or name another file.")
    return _touch(named or user_data_dir() / "evals" / f"{new_session_id()}.jsonl")


def _touch(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def _run_attempts(
    screen: ConsoleScreen, runner: EvalRunner, wanted: list[tuple[EvalCase, int]], jobs: int, path: Path
) -> dict[tuple[str, int], EvalAttempt]:
    from tierline.testing.evals import results

    digests = {case.name: runner.digest(case) for case, number in wanted if number == 1}
    earlier = [each for each in results.reopen_results(path) if each.case in digests and each.verdict != "error"]
    if other := next((each for each in earlier if each.digest != digests[each.case]), None):
        raise UsageError(f"{path} has {other.case} from other flags, or from before it was edited. Name another file.")
    finished = {(each.case, each.number): each for each in earlier}
    left = [(case, number) for case, number in wanted if (case.name, number) not in finished]
    kept = len(finished) - (len(wanted) - len(left))  # Repeats beyond those that are wanted.
    screen.line((f"{len(left)} of {len(wanted)} attempts to make · results in {path}", "dim"))

    def done(attempt: EvalAttempt) -> None:
        results.append_result(path, attempt)
        finished[attempt.case, attempt.number] = attempt
        count = f"[{len(finished) - kept}/{len(wanted)}] "
        took = f"  {format_duration(attempt.seconds)}"
        screen.line(
            (count, "dim"), (f"{attempt.verdict:6} ", _VERDICT_STYLES[attempt.verdict]), attempt.case, (took, "dim")
        )

    block_on(runner.run(left, jobs, done))
    return finished


def _show_failures(screen: ConsoleScreen, flags: CommandFlags, report: EvalReport) -> None:
    for attempt in {each.case: each for each in report.attempts if each.failures}.values():
        screen.line((attempt.case, f"bold {_VERDICT_STYLES[attempt.verdict]}"))
        for failure in attempt.failures:
            screen.line(f"  {abbreviate(failure, 800)}")
        if not isinstance(flags.session_store, InMemoryStore):
            screen.line((f"  {flags.command('log', attempt.session)}", "dim"))


def _show_table(screen: ConsoleScreen, report: EvalReport) -> None:
    from rich.cells import cell_len, set_cell_size

    by_case: dict[str, list[EvalAttempt]] = {}
    for attempt in report.attempts:
        by_case.setdefault(attempt.case, []).append(attempt)
    baseline = report.baseline
    width = min(60, max(5, *map(cell_len, by_case)))
    changes = {name: word for word in ("better", "worse", "new") for name in getattr(baseline, word, ())}
    screen.row((f"{'case':{width}}  {'passed':>9}  {'steps':>5}  {'tokens':>9}  {'usd':>8}  {'time':>8}", "bold"))
    for name, attempts in [*by_case.items(), ("", report.attempts)]:
        count = len(attempts)
        passed = sum(each.verdict == "passed" for each in attempts)
        steps = sum(each.steps for each in attempts)
        tokens = sum(each.tokens for each in attempts)
        seconds = sum(each.seconds for each in attempts)
        usd = "?" if any(each.usd is None for each in attempts) else f"{sum(each.usd or 0 for each in attempts):.4f}"
        screen.row(
            (set_cell_size(name or "total", width), "" if name else "bold"),
            (f"  {f'{passed}/{count}':>9}", "green" if passed == count else "red"),
            f"  {steps:5}  {tokens:9,}  {usd:>8}  {format_duration(seconds):>8}",
            f"  {changes[name]}" if name in changes else "",
        )
    if baseline:
        screen.row(
            f"The baseline passed {baseline.passed}/{baseline.attempts}. "
            f"Cases: {len(baseline.better)} better, {len(baseline.worse)} worse (sign test p = {baseline.p:.2g}), "
            f"{len(baseline.new)} new, {len(baseline.not_run)} not run."
        )
