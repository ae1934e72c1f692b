"""`tierline policy`: explains and checks a policy. It asks the rules as a run would, and calls no tool or model."""

import difflib
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, cast

import click

from tierline.capabilities.mcp import MCP
from tierline.capabilities.skills import Skills
from tierline.channels.cli.options import CommandFlags, config_option, json_option, permission_options, role_option
from tierline.channels.common.screen import ConsoleScreen, format_call
from tierline.coding.agent_setup import AgentSetup, ToolListingContext
from tierline.coding.project import CodingProject
from tierline.coding.sandbox_access_plugin import SandboxAccessPlugin
from tierline.coding.subagents import build_subagent
from tierline.config.compat.claude_tool_calls import to_claude_calls
from tierline.config.loader import ConfigLoader
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import checked_name, checked_roles
from tierline.core.messages import ToolCall
from tierline.core.policy import CallPrincipal, PolicyDecision, PolicyProtocol
from tierline.core.tools import Tool, disambiguate_names
from tierline.foundation.models.model import provider_of
from tierline.foundation.stores import open_store
from tierline.governance.policy.access_rules import parse_access_rule, plain_commands
from tierline.governance.policy.arguments import parse_call
from tierline.governance.policy.coding_policy import CodingAgentPolicy, requested_access
from tierline.governance.policy.lint import did_you_mean
from tierline.governance.policy.policy import Policy, strictest_decision
from tierline.governance.policy.rule import Rule, name_matches, placeholder_tool
from tierline.governance.policy.shell_rules import SHELL_TOOL
from tierline.governance.policy.three_valued import UndecidableMatch
from tierline.governance.taint.containment import taint_approval_reason
from tierline.governance.taint.provenance import ProvenanceIndex
from tierline.orchestration.sync import block_on

_agent_option = click.option("--agent", metavar="MODULE:NAME", help="The policy of an Agent written in Python.")
_model_option = click.option("--model", metavar="SPEC", help="The model, on which the built-in tools depend.")
_OUTCOMES = {"allow": ("allowed", "green"), "ask": ("asked about", "yellow"), "deny": ("denied", "red")}
_HIDDEN_TOOLS_NOTE = "The tools inside this agent's subagents, scripts and workflows cannot be listed"


@click.group()
def policy() -> None:
    """Explain and check the policy. These start the MCP servers, to ask for their tools."""


@policy.command()
@click.argument("call")
@click.option(
    "--as-agent", "chain", metavar="NAME", multiple=True, help="The subagent that calls. Repeat it to go deeper."
)
@role_option
@permission_options
@_agent_option
@_model_option
@config_option
@json_option
def explain(call: str, chain: tuple[str, ...], roles: tuple[str, ...], **given: Any) -> None:
    """Say why a CALL, such as 'order(quantity=200)', would be allowed, asked about or denied."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    name, arguments = parse_call(call)
    agent = _AgentPolicyView.of(flags, screen, chain)
    subagents = [checked_name(subagent, "An agent") for subagent in chain]
    caller = CallPrincipal((agent.setup.agent.name, *subagents), checked_roles(roles))
    tool = agent.find(name, arguments)
    is_refused = False
    try:
        arguments = tool.bind(arguments).arguments if tool in agent.tools else arguments
    except ToolError as error:
        # To leave out an argument that no rule reads is only a short way to ask.
        is_refused = arguments.keys() >= set(tool.spec.parameters.get("required", ()))
        agent.notes.append(f"As written, the call would be refused before policy saw it. {error}")
        decision = strictest_decision(agent.policies, tool, arguments, caller)
    else:
        written = arguments
        arguments, decision = agent.decide(agent.setup, tool, written, caller)
        if agent.setup.builder:
            agent.notes += agent.other_outcomes(tool, written, caller)
    is_untouched_by_taint = decision.verdict == "deny" or decision.only_reads
    report = {
        "call": format_call(tool.name, arguments),
        "verdict": decision.verdict,
        "rule": decision.rule,
        "refused": is_refused,
        "expires": decision.expires if decision.verdict == "ask" else None,
        "approvers": decision.approvers if decision.verdict == "ask" else (),
        "mode": agent.setup.permissions.mode,
        "effect": tool.effect,
        "labels": sorted(tool.labels),
        "defaults": tool.defaults(arguments),
        "rules": [
            *(_rule_report(rule, tool, arguments, caller) for rule in agent.rules if rule.covers(tool)),
            *(_access_rule_report(rule, arguments) for rule in agent.access_rules if tool.name == SHELL_TOOL),
        ],
        "taint": "unchanged" if is_untouched_by_taint else _taint_effect(agent.policies, tool, arguments),
        "notes": agent.notes,
    }
    if flags.as_json:
        screen.json(report)
    else:
        _print_explanation(screen, report)


@policy.command()
@_agent_option
@_model_option
@config_option
@json_option
def check(**given: Any) -> int:
    """List the rules that match no tool or agent, or read an argument that is not there. Exits with 1 if any do."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    agent = _AgentPolicyView.of(flags, screen, ())
    problems = [*agent.setup.permissions.lint(agent.tools, complete=agent.complete), *agent.unknown_agents()]
    if flags.as_json:
        screen.json({"problems": problems, "complete": agent.complete})
        return int(bool(problems))
    for problem in problems:
        screen.row(problem)
    if not agent.complete:
        screen.line(f"{_HIDDEN_TOOLS_NOTE}, so only likely slips are reported.")
    screen.line(
        f"Rules: {len(agent.rules) + len(agent.access_rules)}. Tools: {len(agent.tools)}. Problems: {len(problems)}."
    )
    return int(bool(problems))


@dataclass
class _AgentPolicyView:
    """The tools that an agent has, and the policies that bind it."""

    project: CodingProject
    setup: AgentSetup
    tools: list[Tool]
    policies: list[PolicyProtocol]
    notes: list[str]

    @classmethod
    def of(cls, flags: CommandFlags, screen: ConsoleScreen, chain: tuple[str, ...]) -> "_AgentPolicyView":
        with redirect_stdout(sys.stderr):
            project = _without_api_key(flags.project(screen))
            setup = project.start(open_store(":memory:"), {})
            spec = setup.agent
            policies = list[PolicyProtocol]([setup.permissions])
            notes = []
            files = setup.builder.agents(spec.model.name) if setup.builder else []
            for name in chain:
                if setup.builder and (file := next((f for f in files if f.name.casefold() == name.casefold()), None)):
                    spec = build_subagent(file, spec, Skills.of(setup.builder.folder.skills), "", [])
                    policies += filter(None, [spec.policy])
                else:
                    notes.append(f"If {name} has a policy of its own, that may be stricter.")
            return cls(project, setup, block_on(_list_tools(replace(setup, agent=spec), setup)), policies, notes)

    @property
    def rules(self) -> list[Rule]:
        own = [self.setup.permissions.policy, *(each for each in self.policies if isinstance(each, Policy))]
        return [rule for each in own for rule in (*each.listed, *each.rules)]

    @property
    def access_rules(self) -> list[str]:
        permissions = self.setup.permissions
        return permissions.access_rules if isinstance(permissions, CodingAgentPolicy) else []

    def decide(
        self, setup: AgentSetup, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal
    ) -> tuple[dict[str, Any], PolicyDecision]:
        """The arguments, with the access that a command would be given, and the decision on them."""
        context = cast(Context, ToolListingContext(setup.project.warn))
        for plugin in setup.agent.plugins:
            if isinstance(plugin, SandboxAccessPlugin):
                prepared = block_on(plugin.prepare_call(context, ToolCall(tool.name, arguments)))
                arguments = prepared.arguments if prepared else arguments
        return arguments, strictest_decision([setup.permissions, *self.policies[1:]], tool, arguments, caller)

    def other_outcomes(self, tool: Tool, written: dict[str, Any], caller: CallPrincipal) -> Iterator[str]:
        """The decision is that of `tierline run`, by policy alone. These say where the coding agent may differ."""
        arguments, decision = self.decide(self.setup, tool, written, caller)
        if decision.verdict == "deny":
            return
        is_open = decision.verdict == "ask" and not decision.by_rule and "unconfined" not in tool.labels
        if is_open and self.setup.automatic.rules_cover(tool.name, arguments, tool.labels):
            yield "You have said to always allow this, so you are not asked. `tierline allowed` lists such rules."
        project = replace(self.project, attended=True, consent=lambda *_: False, warn=lambda _: None)
        with redirect_stdout(sys.stderr):
            attended = project.start(open_store(":memory:"), {})
        given, other = self.decide(attended, tool, written, caller)
        if other.verdict != decision.verdict or requested_access(tool, given) != requested_access(tool, arguments):
            outcome = _OUTCOMES[other.verdict][0]
            yield f"That is for `tierline run`. At a terminal it would be {outcome}: {_reason(other.rule)}."
        assert attended.builder
        root = attended.builder.root
        for hook in (hook for hook in attended.builder.folder.hooks if hook.event == "PreToolUse"):
            calls = to_claude_calls(ToolCall(tool.name, arguments), root)
            if any(call.is_for(hook, hook.project_folder(root)) for call in calls):
                yield f"A hook may still deny it: {hook.summary:.200}"

    @property
    def complete(self) -> bool:
        spec = self.setup.agent
        hides = any(tool.hides_calls for tool in self.tools)
        return not (hides or len(spec.team) > 1 or (spec.strategy.workflow and not self.setup.builder))

    def unknown_agents(self) -> Iterator[str]:
        """A subagent written in Python is a tool of its name. Those that a strategy makes are in no list."""
        spec = self.setup.agent
        known = {spec.name, *spec.team, *(tool.name for tool in self.tools if tool.hides_calls)}
        if builder := self.setup.builder:
            known |= {file.name for file in builder.agents(spec.model.name)}
        for rule in self.rules:
            for name in rule.agent or ():
                if any(name_matches(name, each) for each in known):
                    continue
                if (near := did_you_mean(name, known)) or (self.complete and not spec.strategy.workflow):
                    yield f"The rule `{rule}` matches no agent named {name}.{near}"

    def find(self, name: str, arguments: dict[str, Any]) -> Tool:
        found = [tool for tool in self.tools if tool.name == name] or [t for t in self.tools if name in t.spellings]
        if len(found) == 1:
            return found[0]
        near = [tool.name for tool in found] or difflib.get_close_matches(name, [tool.name for tool in self.tools])
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        if self.complete or found:
            raise UsageError(f"The agent has no tool named {name:.80}.{hint or ' `tierline inspect` lists them.'}")
        self.notes.append(f"{_HIDDEN_TOOLS_NOTE}, so {name} is taken for a write with no labels and no defaults.{hint}")
        return placeholder_tool(name, arguments)


def _without_api_key(project: CodingProject) -> CodingProject:
    """The model is never asked, so a check in CI needs no key. Only its provider's own server would demand one."""
    if project.agent:
        return project
    loader = ConfigLoader(project.folder, project.file, is_named=bool(project.config))
    named = project.model or loader.merge([(folder, True) for folder in loader.project_folders]).config.model
    return replace(project, base_url="http://unused.invalid") if named and provider_of(named) != "local" else project


async def _list_tools(agent: AgentSetup, root: AgentSetup) -> list[Tool]:
    try:
        return disambiguate_names(await agent.tools())
    finally:
        for toolset in root.agent.toolsets:
            if isinstance(toolset, MCP):
                await toolset.close()


def _rule_report(rule: Rule, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal) -> dict[str, Any]:
    match = rule.evaluate(tool, arguments, caller)
    why: str | None
    if isinstance(match, UndecidableMatch):
        state = "doubt"
        why = match.reason
    else:
        state = "yes" if match else "no"
        why = None if rule.applies_to(caller) else "it is for another agent or role"
    return {"rule": str(rule), "verdict": rule.verdict, "matches": state, "why": why}


def _access_rule_report(text: str, arguments: dict[str, Any]) -> dict[str, Any]:
    rule = parse_access_rule(text)
    command = rule.command if rule else None
    matches = not command or any(map(command.allows, plain_commands(arguments)))
    return {"rule": f"allow {text}", "verdict": "allow", "matches": "yes" if matches else "no", "why": None}


def _taint_effect(policies: list[PolicyProtocol], tool: Tool, arguments: dict[str, Any]) -> str:
    """With no evidence, the quiet mode doubts every target."""
    if taint_approval_reason(policies, tool, arguments, "a stranger", ProvenanceIndex()) is None:
        return "unchanged"
    return "quiet" if policies[0].containment(tool) == "quiet" else "ask"


def _reason(rule: str) -> str:
    reasons = {
        "default": "no rule matches",
        **{f"{each} writes": f"no rule matches, it changes things, and writes is {each}" for each in _OUTCOMES},
    }
    return reasons.get(rule, rule)


def _print_explanation(screen: ConsoleScreen, report: dict[str, Any]) -> None:
    outcome, colour = ("refused", "red") if report["refused"] else _OUTCOMES[report["verdict"]]
    screen.row(f"{report['call']} would be ", (outcome, f"bold {colour}"), ".")
    facts = {
        "Because": "the tool itself does not take it" if report["refused"] else _reason(report["rule"]),
        "Approver": " and ".join(report["approvers"]),
        "Expires": report["expires"] and f"after {report['expires']:g} seconds",
        "Tool": ", ".join([report["effect"], *report["labels"]]),
        "Defaults": report["defaults"] and format_call("", report["defaults"])[1:-1],
        "Mode": report["mode"],
        "Taint": {
            "unchanged": "an untrusted read before it would change nothing",
            "ask": "after an untrusted read, a person must approve it, and --yes cannot",
            "quiet": "after an untrusted read, a person must approve it unless the quiet mode can vouch for it",
        }[report["taint"]],
    }
    for label, fact in facts.items():
        if fact:
            screen.row((f"  {label:<10}", "dim"), fact)
    if report["rules"]:
        screen.row(("Rules for this tool", "bold"))
    for found in report["rules"]:
        state = {"yes": "matches", "no": "no match", "doubt": "in doubt"}[found["matches"]]
        why = f"  ({found['why']})" if found["why"] else ""
        screen.row((f"  {state:<10}", "dim" if found["matches"] == "no" else ""), found["rule"], (why, "dim"))
    for note in report["notes"]:
        screen.problem("note", note)
