"""Checks Tierline against each provider whose key is set, with its default model, and prints a table."""

import argparse
import asyncio
import logging
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evals.live.checks import CHECKS, WEB_SEARCH, Check
from evals.live.table import Column, report
from evals.live.trial import Target, Trial
from tierline.core.errors import UsageError
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

CAP = 0.50
NO_KEY = """\
No provider's key is set, so nothing was checked. Set one or more of these, and run `make live` again:

  {variables}

Or name a model:        make live ARGS="--model vertex:NAME"
Or try it with no key:  make live ARGS=--strict"""


class ModelOption(argparse.Action):
    """`--model` starts a target, and the other options of its group belong to the last one."""

    def __call__(self, parser: argparse.ArgumentParser, flags: Any, value: Any, option: str | None = None) -> None:
        if option == "--model":
            flags.named.append(Target(value))
        elif not flags.named:
            parser.error(f"{option} belongs after the --model that it is for.")
        else:
            setting = {"input": value[0], "output": value[1]} if option == "--price" else value
            flags.named[-1] = Target(flags.named[-1].spec, {**flags.named[-1].options, self.dest: setting})


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m evals.live", description=__doc__, allow_abbrev=False)
    parser.add_argument("--usd", type=float, default=CAP, help=f"the cap for each model; by default {CAP:.2f}")
    parser.add_argument("--web-search", action="store_true", help="also check web search, which has a fee")
    parser.add_argument("--check", action="append", metavar="TEXT", help="run only the checks with this in their name")
    parser.add_argument("--logs", type=Path, default=Path("build/live"), help="the folder for the wire logs")
    named = parser.add_argument_group("more models", "Repeatable. An option is for the --model before it.")
    named.add_argument("--model", action=ModelOption, metavar="SPEC")
    named.add_argument("--base-url", action=ModelOption, metavar="URL")
    named.add_argument("--base-model", action=ModelOption, metavar="NAME", help="the model of an Azure deployment")
    named.add_argument("--price", action=ModelOption, nargs=2, type=float, metavar=("INPUT", "OUTPUT"))
    where = parser.add_argument_group("in place of the providers whose keys are set").add_mutually_exclusive_group()
    where.add_argument("--only", action="store_true", help="only the models that are named")
    where.add_argument("--strict", action="store_true", help="the strict provider, as each default model and cloud")
    where.add_argument("--llama-cpp", action="store_true", help="llama.cpp's server, with a tiny model")
    flags = parser.parse_args(arguments, argparse.Namespace(named=[]))
    if not 0 < flags.usd < 1000:
        parser.error("--usd must be above 0 and below 1,000.")
    if flags.only and not flags.named:
        parser.error("--only needs a --model.")
    if flags.llama_cpp and flags.named:
        parser.error("--llama-cpp brings its own model, so it does not go with --model.")
    if flags.strict and any("base_url" in target.options for target in flags.named):
        parser.error("--strict starts its own servers, so it does not go with --base-url.")
    flags.checks = chosen_checks(flags.check, flags.web_search)
    if not flags.checks:
        parser.error(f"No check has that in its name. There are: {'; '.join(CHECKS)} (with --web-search).")
    return flags


def chosen_checks(texts: Sequence[str] | None, web_search: bool) -> dict[str, Check]:
    names = [name for name in CHECKS if web_search or name != WEB_SEARCH]
    return {name: CHECKS[name] for name in names if not texts or any(text.lower() in name.lower() for text in texts)}


def default_models() -> dict[str, str]:
    """Each default model, by the variable that chooses it."""
    entries = ProviderCatalogue().entries.items()
    return {entry.key_names[0]: f"{name}:{entry.default_model}" for name, entry in entries if entry.default_model}


def choose_targets(flags: argparse.Namespace, servers: ExitStack) -> list[Target]:
    if flags.strict:
        from evals.live.strict import StrictServers, all_targets

        strict = StrictServers(servers)
        return [strict.serve(target)[0] for target in flags.named or all_targets()]
    if flags.llama_cpp:
        from evals.live.llama_cpp import llama_cpp_targets

        return servers.enter_context(llama_cpp_targets())
    keyed = [Target(spec) for key, spec in default_models().items() if os.environ.get(key, "").strip()]
    # A provider's key may be meant for the server that is named, so it is not also sent to the provider.
    elsewhere = {target.spec.partition(":")[0] for target in flags.named if "base_url" in target.options}
    keyed = [target for target in keyed if target not in flags.named and target.spec.partition(":")[0] not in elsewhere]
    if targets := flags.named if flags.only else [*keyed, *flags.named]:
        return targets
    raise UsageError(
        NO_KEY.format(variables="\n  ".join(f"{key:<20} {spec}" for key, spec in default_models().items()))
    )


async def check_model(target: Target, checks: Mapping[str, Check], cap: float, wire_log: Path) -> Column:
    wire_log.unlink(missing_ok=True)
    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(target, cap, Path(scratch), wire_log)
        for name, check in checks.items():
            verdicts[name] = await trial.judge(check)
            print("F" if verdicts[name].outcome.failed else ".", end="", file=sys.stderr, flush=True)
    return Column(target.spec, verdicts, trial.usage.usd or 0.0)


async def check_models(targets: Sequence[Target], flags: argparse.Namespace) -> list[Column]:
    flags.logs.mkdir(parents=True, exist_ok=True)
    names = [re.sub(r"[^\w.-]", "-", f"{number}-{target.spec}") for number, target in enumerate(targets, 1)]
    runs = [
        check_model(target, flags.checks, flags.usd, flags.logs / f"{name}.jsonl")
        for target, name in zip(targets, names, strict=True)
    ]
    # The targets of llama.cpp share one cache, which they would take from each other.
    return [await run for run in runs] if flags.llama_cpp else await asyncio.gather(*runs)


def main(arguments: Sequence[str]) -> int:
    flags = parse(arguments)
    logging.getLogger("tierline.warnings").setLevel(logging.ERROR)  # The report has them.
    with ExitStack() as servers:
        # The coding agent's checkpoints do not belong among the user's own.
        os.environ["XDG_DATA_HOME"] = servers.enter_context(tempfile.TemporaryDirectory())
        targets = choose_targets(flags, servers)
        specs = ", ".join(target.spec for target in targets)
        print(f"Checking {specs}, for at most ${flags.usd:g} each.", file=sys.stderr, flush=True)
        columns = asyncio.run(check_models(targets, flags))
    print("\n", file=sys.stderr)
    print(report(columns))
    print(f"\nThe requests and responses are in {flags.logs}, without keys.")
    if flags.strict or flags.llama_cpp:
        print("No hosted provider was called, and nothing was paid.")
    return int(any(verdict.outcome.failed for column in columns for verdict in column.verdicts.values()))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
