"""The agent loop. It keeps nothing that matters in variables: each pass reads the state and does the next thing.

So starting, resuming after a pause and resuming after a crash are the same code, for the root and for a subagent. A
workflow can take the model's place. Its work is one turn of the conversation, so any strategy can go on from it.
"""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tierline.core.events import (
    InputDelivered,
    InputReceived,
    StrategyFinished,
    StrategyStarted,
    TextDelta,
    ToolFinished,
)
from tierline.core.json_values import as_text, checked_json_value, checked_text, to_json_value
from tierline.core.limits import MAX_CORRECTIONS, MAX_TEXT, REPEATS_STOPPED, REPEATS_WARNED
from tierline.core.messages import Reply, ToolMessage
from tierline.core.output import check_not_truncated
from tierline.core.plugin import overrides, wrap_with_hooks
from tierline.orchestration.kernel.compaction import ContextCompactor
from tierline.orchestration.kernel.gateway.pipeline import run_tool_call
from tierline.orchestration.kernel.model_request import ContextOverflowError, ModelRequestStep
from tierline.orchestration.kernel.supervisor import AgentStoppedError
from tierline.orchestration.kernel.tool_registry import ToolRegistry, missing_tool_message
from tierline.orchestration.state.conversation import REFUSED

if TYPE_CHECKING:
    from tierline.orchestration.workflows.context import RunContext

TRUNCATION_ADVICE = "Thinking counts towards that limit: raise max_tokens or the cap in dollars, or lower reasoning."


async def run_agent(scope: RunContext) -> Any:
    """Take the conversation at `scope.path` to its answer, and return that as JSON."""
    plugins = () if scope.spec.is_worker else scope.spec.plugins
    hooks = [plugin.around_run for plugin in plugins if overrides(plugin, "around_run")]
    work = partial(run_workflow, scope) if scope.spec.strategy.workflow else _AgentLoop(scope).run
    with scope.supervisor.branch(scope.path):
        await check_strategy(scope)
        answer = to_json_value(await wrap_with_hooks(hooks, scope, work)())
    if hooks and scope.spec.output:  # A plugin may have returned anything.
        scope.spec.output.load(answer)
    return answer


class _AgentLoop:
    def __init__(self, scope: RunContext) -> None:
        self.first_scope = scope
        self.conversation = scope.supervisor.state.conversation(scope.path)
        self.corrections = 0
        self.switch_agent(None)

    def switch_agent(self, agent: str | None) -> None:
        """Work as the agent that holds the conversation. The first one's policy, plugins and output type still bind."""
        first = self.first_scope.spec
        spec = first.team.get(agent, first) if agent else first
        if spec is not first and any(overrides(p, "around_run") and p not in first.plugins for p in spec.plugins):
            raise AgentStoppedError(
                f"{spec.name} has an around_run plugin. Give that to {first.name}, which hands over."
            )
        self.scope = (
            self.first_scope if spec is first else self.first_scope.for_agent(replace(spec, output=first.output))
        )
        self.agent = agent
        self.spec = self.scope.spec
        self.registry = ToolRegistry(self.spec, self.conversation, self.scope.path, self.scope.supervisor.state.without)
        self.compactor = ContextCompactor(self.scope, self.conversation)

    async def run(self) -> Any:
        thread = self.conversation
        while True:
            await self.scope.supervisor.checkpoint()
            if thread.agent != self.agent:
                self.switch_agent(thread.agent)
            if thread.calls:
                await self.run_tool_calls()
            elif thread.inbox:
                await deliver_input(self.scope)
            elif thread.refusal:
                raise AgentStoppedError(thread.refusal)
            elif thread.answer:
                try:
                    return self.parse_answer(thread.answer)
                except ValueError as problem:
                    self.ask_for_correction(str(problem))
            elif thread.repeats >= REPEATS_WARNED and isinstance(thread.messages[-1], ToolMessage):
                self.warn_of_repeats()
            else:
                await self.call_model()

    async def call_model(self) -> None:
        """Get the model's next reply, or else make room for it."""
        request = await self.registry.request(self.scope)
        if await self.compactor.make_room(request):
            return
        try:
            await ModelRequestStep(self.scope, self.conversation).run(request)
        except ContextOverflowError as error:
            await self.compactor.overflowed(request, str(error))

    async def run_tool_calls(self) -> None:
        """Send the last reply's calls through the gateway, all at once, so that their questions are asked together.

        Reads and composites run side by side. A write waits for the calls before it and holds back those after it.
        """
        if self.registry.stale:
            await self.registry.refresh(self.scope)
            await self.wait_for_missing_tools()
        self.corrections = 0
        earlier: list[asyncio.Task[ToolFinished]] = []
        writes: list[asyncio.Task[ToolFinished]] = []
        async with asyncio.TaskGroup() as group:
            for position, (path, call) in enumerate(self.conversation.calls.items()):
                tool = self.registry.find(call, position)
                after = tuple(earlier if tool.alone else writes)
                earlier.append(group.create_task(run_tool_call(self.scope.at(path), tool, call, after)))
                if tool.alone:
                    writes.append(earlier[-1])

    async def wait_for_missing_tools(self) -> None:
        """Neither an approval nor a workflow's progress is lost because a tool is missing just now."""
        for call in (self.scope.supervisor.state.calls[path] for path in self.conversation.calls):
            answer = call.elicitation_answer or call.answer
            at_stake = call.effect == "composite" or (answer and answer.approve and not call.effect)
            if at_stake and not call.result and call.tool not in self.registry:
                await self.scope.supervisor.halt(self.scope.path, "failed", missing_tool_message(call.tool))

    def parse_answer(self, answer: Reply) -> Any:
        """Return the answer's value. Raises ValueError, worded for the model, if it is of no use."""
        check_not_truncated(answer)
        if not answer.text.strip():
            raise ValueError("The reply was empty.")
        return self.spec.output.extract(answer.final_text) if self.spec.output else answer.text

    def ask_for_correction(self, problem: str) -> None:
        if self.corrections == MAX_CORRECTIONS:
            advice = f" {TRUNCATION_ADVICE}" if self.conversation.cut_off_at else ""
            raise AgentStoppedError(
                f"The model gave no usable answer in {MAX_CORRECTIONS + 1} tries. {problem}{advice}"
            )
        self.corrections += 1
        self.nudge(f"{problem} Answer again.")

    def warn_of_repeats(self) -> None:
        repeated = f"the same call {self.conversation.repeats} times with the same result"
        if self.conversation.repeats >= REPEATS_STOPPED:
            raise AgentStoppedError(f"The model repeated {repeated}, so it was stopped.", "limit")
        self.nudge(f"You have repeated {repeated}. Do something else, or give your answer, or you will be stopped.")

    def nudge(self, text: str) -> None:
        self.scope.supervisor.journal.record(InputReceived(f"[{text}]", nudge=True), self.scope.path)


async def check_strategy(scope: RunContext) -> None:
    """Another strategy would begin the work again, and repeat its writes."""
    thread = scope.supervisor.state.conversation(scope.path)
    strategy = scope.spec.strategy
    if thread.workflow and thread.workflow.name != strategy.name:
        began = f"the strategy {thread.workflow.name}"
    elif strategy.workflow and thread.turns and not (thread.workflow or thread.workflow_result):
        began = "a plain loop"
    else:
        return
    reason = f"This run began under {began}, so it cannot go on under {strategy.name}. Change it back, and resume."
    await scope.supervisor.halt(scope.path, "failed", reason)


async def run_workflow(scope: RunContext) -> Any:
    """Put the conversation's requests to the agent's workflow, until none is left. Returns the last answer."""
    run = scope.supervisor
    thread = scope.supervisor.state.conversation(scope.path)
    while True:
        await run.checkpoint()
        if thread.workflow:
            await _run_workflow_turn(scope.at(thread.workflow.path), "\n\n".join(item.text for item in thread.requests))
        elif thread.inbox:
            await deliver_input(scope)
        elif thread.refusal:
            raise AgentStoppedError(thread.refusal)
        elif thread.workflow_result and (thread.answer or not thread.requests):
            return thread.workflow_result.output
        else:
            start = StrategyStarted(scope.spec.strategy.name, scope.spec.strategy.takes_messages)
            run.journal.record(start, f"{scope.path}/turn{thread.turns + 1}")


async def _run_workflow_turn(turn: RunContext, goal: str) -> None:
    run = turn.supervisor
    workflow = turn.spec.strategy.workflow
    assert workflow
    with run.branch(turn.path), run.interruptible(turn.path):
        output = checked_json_value(await turn.compose(lambda ctx: workflow(ctx, goal)), "The answer")
    if turn.spec.output:  # Before it is recorded, so that a mended workflow can answer again.
        turn.spec.output.load(output)
    run.raise_if_stopping()
    answer = run.journal.record(StrategyFinished(output), turn.path)
    run.event_bus.publish_live(TextDelta(as_text(answer.output), turn.agent, path=turn.path))


async def deliver_input(scope: RunContext) -> None:
    spec = scope.spec
    replaced = dict[int, str]()
    refusal = None
    # At the root, the first agent's plugins still bind after a handoff.
    plugins = scope.hooks.plugins if "/" not in scope.path else () if spec.is_worker else spec.plugins
    hooks = [plugin.prepare_input for plugin in plugins if overrides(plugin, "prepare_input")]
    for item in scope.supervisor.state.conversation(scope.path).inbox:  # It may grow while a plugin decides.
        if hooks and not item.nudge:
            text = item.text
            refusal = None
            try:
                for hook in hooks:
                    text = checked_text(await hook(scope, text) or text, "What a plugin returned")
            except Exception as error:
                text = REFUSED
                refusal = scope.supervisor.describe_user_error(scope.path, error)
            replaced |= {item.seq: text} if text != item.text else {}
    # A character is about a quarter of a token, so one text takes at most about a quarter of the window.
    page = (
        max(1000, min(spec.max_result_chars, spec.model.window or spec.max_result_chars))
        if spec.max_result_chars
        else MAX_TEXT
    )
    scope.supervisor.journal.record(InputDelivered(page, replaced, refusal), scope.path)
