"""`tierline doctor`: probes the model that `run` would use, and shows each result as it comes."""

from dataclasses import replace
from typing import Any

import click
import msgspec

from tierline.channels.cli.options import CommandFlags, json_option, model_options
from tierline.channels.common.screen import ConsoleScreen
from tierline.config.tierline_toml import CONFIG_FILE_NAME, ProjectConfig
from tierline.foundation.doctor.probes import DEFAULT_PROBE_TOKENS, ModelProber, ProbeFinding, ProbeStatus
from tierline.foundation.models.model import Model
from tierline.orchestration.sync import block_on

_STATUS_STYLES: dict[ProbeStatus, str] = {
    "passed": "green",
    "warning": "bold yellow",
    "failed": "bold red",
    "not_run": "dim",
}


@click.command()
@model_options
@click.option(
    "--context",
    type=click.IntRange(1000, 1_000_000),
    metavar="N",
    help=f"Tokens in the long prompt that shows whether the server cuts it. By default {DEFAULT_PROBE_TOKENS}.",
)
@json_option
def doctor(context: int | None, **given: Any) -> int:
    """Test the model: its connection, streaming, tool calls, structured output and context size."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    project = flags.project(screen)
    model = project.chosen_model()
    config = replace(project, consent=lambda *_: False).settings()  # The question of trust has been asked.
    budget = config.model_settings.reasoning
    prober = ModelProber(model, context, budget if isinstance(budget, int) else 0)
    why = _why_this_model(flags, config, model)
    show = screen.line if flags.as_json else screen.row
    where = f"at {model.base_url}" if model.base_url else "on this machine"
    show("Probing ", (model.name, "bold"), f" {where} ({why})")

    async def run_probes() -> list[ProbeFinding]:
        findings = []
        async for finding in prober.run(lambda name: screen.hint(f"Trying: {name}")):
            findings.append(finding)
            screen.end_line()
            status = (f"{finding.status.replace('_', ' '):9}", _STATUS_STYLES[finding.status])
            show(status, (f"{finding.probe:19}", "bold"), finding.detail)
            if finding.fix:
                show(f"{'':9}", (f"{'to fix it':19}", "dim"), finding.fix)
        return findings

    findings = block_on(run_probes())
    usage = prober.usage
    statuses = [finding.status for finding in findings]
    counts = ", ".join(
        f"{status.replace('_', ' ')} {statuses.count(status)}" for status in _STATUS_STYLES if status in statuses
    )
    cost = f" · ${usage.usd:.4f}" if usage.usd else ""
    show((f"{counts} · {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{cost}", "dim"))
    ok = "failed" not in statuses
    if flags.as_json:
        spent = {name: getattr(usage, name) for name in ("input_tokens", "output_tokens", "usd")}
        about = {"model": model.name, "base_url": model.base_url, "why": why}
        screen.json(about | {"ok": ok, "findings": msgspec.to_builtins(findings), "usage": spent})
    return 0 if ok else 1


def _why_this_model(flags: CommandFlags, config: ProjectConfig, model: Model) -> str:
    if flags.model:
        return "named by --model"
    if config.model:
        return f"named in {flags.config or CONFIG_FILE_NAME}"
    if model.chosen_by:
        return f"because {model.chosen_by} is set"
    return "because no model is named and no key chooses one"
