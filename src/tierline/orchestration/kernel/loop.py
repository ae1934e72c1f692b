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
    plugins = () if scope.spec.part else scope.spec.plugins
    hooks = [plugin.around_run for plugin in plugins if overrides(plugin, "around_run")]
    work = partial(run_workflow, scope) if scope.spec.strategy.workflow else _AgentLoop(scope).run
    with scope.run.branch(scope.path):
        await check_strategy(scope)
        answer = to_json_value(await wrap_with_hooks(hooks, scope, work)())
    if hooks and scope.spec.output:  # A plugin may have returned anything.
        scope.spec.output.load(answer)
    return answer


class _AgentLoop:
    def __init__(self, scope: RunContext) -> None:
        self.first = scope
        self.thread = scope.run.state.thread(scope.path)
        self.corrections = 0
        self.become(None)

    def become(self, agent: str | None) -> None:
        """Work as the agent that holds the conversation. The first one's policy, plugins and output type still bind."""
        first = self.first.spec
        spec = first.team.get(agent, first) if agent else first
        if spec is not first and any(overrides(p, "around_run") and p not in first.plugins for p in spec.plugins):
            raise AgentStoppedError(
                f"{spec.name} has an around_run plugin. Give that to {first.name}, which hands over."
            )
        self.scope = self.first if spec is first else self.first.entering(replace(spec, output=first.output))
        self.agent = agent
        self.spec = self.scope.spec
        self.registry = ToolRegistry(self.spec, self.thread, self.scope.path, self.scope.run.state.without)
        self.compactor = ContextCompactor(self.scope, self.thread)

    async def run(self) -> Any:
        thread = self.thread
        while True:
            await self.scope.run.checkpoint()
            if thread.agent != self.agent:
                self.become(thread.agent)
            if thread.calls:
                await self.act()
            elif thread.inbox:
                await deliver_input(self.scope)
            elif thread.refusal:
                raise AgentStoppedError(thread.refusal)
            elif thread.answer:
                try:
                    return self.read(thread.answer)
                except ValueError as problem:
                    self.correct(str(problem))
            elif thread.repeats >= REPEATS_WARNED and isinstance(thread.messages[-1], ToolMessage):
                self.object_to_repeats()
            else:
                await self.think()

    async def think(self) -> None:
        """Get the model's next reply, or else make room for it."""
        request = await self.registry.request(self.scope)
        if await self.compactor.make_room(request):
            return
        try:
            await ModelRequestStep(self.scope, self.thread).take(request)
        except ContextOverflowError as error:
            await self.compactor.overflowed(request, str(error))

    async def act(self) -> None:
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
            for position, (path, call) in enumerate(self.thread.calls.items()):
                tool = self.registry.find(call, position)
                after = tuple(earlier if tool.alone else writes)
                earlier.append(group.create_task(run_tool_call(self.scope.at(path), tool, call, after)))
                if tool.alone:
                    writes.append(earlier[-1])

    async def wait_for_missing_tools(self) -> None:
        """Neither an approval nor a workflow's progress is lost because a tool is missing just now."""
        for call in (self.scope.run.state.calls[path] for path in self.thread.calls):
            answer = call.response or call.answer
            at_stake = call.effect == "composite" or (answer and answer.approve and not call.effect)
            if at_stake and not call.result and call.tool not in self.registry:
                await self.scope.run.halt(self.scope.path, "failed", missing_tool_message(call.tool))

    def read(self, answer: Reply) -> Any:
        """Return the answer's value. Raises ValueError, worded for the model, if it is of no use."""
        check_not_truncated(answer)
        if not answer.text.strip():
            raise ValueError("The reply was empty.")
        return self.spec.output.extract(answer.final_text) if self.spec.output else answer.text

    def correct(self, problem: str) -> None:
        if self.corrections == MAX_CORRECTIONS:
            advice = f" {TRUNCATION_ADVICE}" if self.thread.cut_off_at else ""
            raise AgentStoppedError(
                f"The model gave no usable answer in {MAX_CORRECTIONS + 1} tries. {problem}{advice}"
            )
        self.corrections += 1
        self.nudge(f"{problem} Answer again.")

    def object_to_repeats(self) -> None:
        repeated = f"the same call {self.thread.repeats} times with the same result"
        if self.thread.repeats >= REPEATS_STOPPED:
            raise AgentStoppedError(f"The model repeated {repeated}, so it was stopped.", "limit")
        self.nudge(f"You have repeated {repeated}. Do something else, or give your answer, or you will be stopped.")

    def nudge(self, text: str) -> None:
        self.scope.run.journal.record(InputReceived(f"[{text}]", nudge=True), self.scope.path)


async def check_strategy(scope: RunContext) -> None:
    """Another strategy would begin the work again, and repeat its writes."""
    thread = scope.run.state.thread(scope.path)
    strategy = scope.spec.strategy
    if thread.task and thread.task.name != strategy.name:
        began = f"the strategy {thread.task.name}"
    elif strategy.workflow and thread.turns and not (thread.task or thread.outcome):
        began = "a plain loop"
    else:
        return
    reason = f"This run began under {began}, so it cannot go on under {strategy.name}. Change it back, and resume."
    await scope.run.halt(scope.path, "failed", reason)


async def run_workflow(scope: RunContext) -> Any:
    """Put the conversation's requests to the agent's workflow, until none is left. Returns the last answer."""
    run = scope.run
    thread = scope.run.state.thread(scope.path)
    while True:
        await run.checkpoint()
        if thread.task:
            await _run_workflow_turn(scope.at(thread.task.path), "\n\n".join(item.text for item in thread.requests))
        elif thread.inbox:
            await deliver_input(scope)
        elif thread.refusal:
            raise AgentStoppedError(thread.refusal)
        elif thread.outcome and (thread.answer or not thread.requests):
            return thread.outcome.output
        else:
            start = StrategyStarted(scope.spec.strategy.name, scope.spec.strategy.converses)
            run.journal.record(start, f"{scope.path}/turn{thread.turns + 1}")


async def _run_workflow_turn(turn: RunContext, goal: str) -> None:
    run = turn.run
    workflow = turn.spec.strategy.workflow
    assert workflow
    with run.branch(turn.path), run.loosely(turn.path):
        output = checked_json_value(await turn.compose(lambda ctx: workflow(ctx, goal)), "The answer")
    if turn.spec.output:  # Before it is recorded, so that a mended workflow can answer again.
        turn.spec.output.load(output)
    run.check()
    answer = run.journal.record(StrategyFinished(output), turn.path)
    run.observers.live(TextDelta(as_text(answer.output), turn.agent, path=turn.path))


async def deliver_input(scope: RunContext) -> None:
    spec = scope.spec
    replaced = dict[int, str]()
    refusal = None
    # At the root, the first agent's plugins still bind after a handoff.
    plugins = scope.hooks.plugins if "/" not in scope.path else () if spec.part else spec.plugins
    hooks = [plugin.prepare_input for plugin in plugins if overrides(plugin, "prepare_input")]
    for item in scope.run.state.thread(scope.path).inbox:  # It may grow while a plugin decides.
        if hooks and not item.nudge:
            text = item.text
            refusal = None
            try:
                for hook in hooks:
                    text = checked_text(await hook(scope, text) or text, "What a plugin returned")
            except Exception as error:
                text = REFUSED
                refusal = scope.run.explain(scope.path, error)
            replaced |= {item.seq: text} if text != item.text else {}
    # A character is about a quarter of a token, so one text takes at most about a quarter of the window.
    page = max(1000, min(spec.page, spec.model.window or spec.page)) if spec.page else MAX_TEXT
    scope.run.journal.record(InputDelivered(page, replaced, refusal), scope.path)
