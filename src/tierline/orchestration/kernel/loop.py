"""The agent loop. It keeps nothing that matters in variables: each pass reads the state and does the next thing.

So starting, resuming after a pause and resuming after a crash are the same code, for the root and for a subagent. A
workflow can take the model's place. Its work is one turn of the conversation, so any strategy can go on from it.
"""

import asyncio
from functools import partial
from typing import Any

from msgspec.structs import replace

from tierline.core.errors import AgentStoppedError, Retry
from tierline.core.event_path import EventPath
from tierline.core.events import (
    InputDelivered,
    InputReceived,
    RunFinished,
    StrategyFinished,
    StrategyStarted,
    TextDelta,
)
from tierline.core.json_values import as_text, checked_json_value, checked_text, to_json_value
from tierline.core.limits import MAX_CORRECTIONS, REPEATS_STOPPED, REPEATS_WARNED
from tierline.core.messages import Reply, ToolMessage
from tierline.core.output import check_not_truncated
from tierline.core.plugin import overrides, wrap_with_hooks
from tierline.orchestration.kernel.background import BackgroundCalls
from tierline.orchestration.kernel.compaction import ContextCompactor
from tierline.orchestration.kernel.handoff import holder_scope
from tierline.orchestration.kernel.model_request import ContextOverflowError, ModelRequestStep
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.tool_registry import ToolRegistry, missing_tool_failure, would_lose_work
from tierline.orchestration.kernel.validators import validated_answer

REFUSED = "[This message was refused, so it is left out.]"
TRUNCATION_ADVICE = "Thinking counts towards that limit: raise max_tokens or the cap in dollars, or lower reasoning."


async def run_agent(scope: RunScope) -> Any:
    """Take the conversation at `scope.path` to its answer, and return that as JSON."""
    plugins = () if scope.spec.is_worker else scope.spec.plugins
    hooks = [plugin.around_run for plugin in plugins if overrides(plugin, "around_run")]
    calls = BackgroundCalls(scope)
    work = partial(run_workflow, scope) if scope.spec.strategy.workflow else _AgentLoop(scope, calls).run

    async def reply() -> Any:
        answer = to_json_value(await wrap_with_hooks(hooks, scope.new_context(), work)())
        if hooks and scope.spec.output:  # A plugin may have returned anything.
            scope.spec.output.load(answer)
        return answer

    _check_tenant(scope)
    with scope.supervisor.branch(scope.path):
        await check_strategy(scope)
        return await calls.converse(reply)


def _check_tenant(scope: RunScope) -> None:
    if not scope.spec.serves(scope.state.tenant):
        raise AgentStoppedError(scope.spec.tenant_refusal(scope.state.tenant))
    if scope.spec.caps_tenants and not scope.supervisor.budget.tenant_caps:
        scope.new_context().warn(
            f"The caps on tenants of {scope.spec.name} do not apply, as it works under the budget of the agent that "
            "began the run. Give them to that one."
        )


class _AgentLoop:
    def __init__(self, scope: RunScope, calls: BackgroundCalls) -> None:
        self.first_scope = scope
        self.calls = calls
        self.conversation = scope.state.conversation(scope.path)
        self.corrections = 0  # Of answers that could not be read, since the last tool call.
        self.switch_agent(None)

    def switch_agent(self, agent: str | None) -> None:
        """Work as the agent that holds the conversation."""
        self.scope = holder_scope(self.first_scope, agent)
        if self.scope is not self.first_scope:
            _check_tenant(self.scope)
        self.ctx = self.scope.new_context()
        self.agent = agent
        self.spec = self.scope.spec
        self.registry = ToolRegistry(self.spec, self.conversation, self.scope.path, self.scope.without)
        self.compactor = ContextCompactor(self.scope, self.conversation)

    async def run(self) -> Any:
        conversation = self.conversation
        while True:
            await self.scope.supervisor.flush_and_take_inbox()
            if conversation.agent != self.agent:
                self.switch_agent(conversation.agent)
            if conversation.calls:
                await self.run_tool_calls()
            elif conversation.inbox:
                await deliver_input(self.scope)
            elif conversation.refusal:
                raise AgentStoppedError(conversation.refusal)
            elif conversation.answer:
                try:
                    answer = self.parse_answer(conversation.answer)
                except ValueError as problem:
                    self.ask_for_correction(str(problem), by_validator=False)
                    continue
                try:
                    return await validated_answer(self.spec, self.ctx, answer)
                except Retry as problem:
                    self.ask_for_correction(str(problem), by_validator=True)
            elif conversation.repeats >= REPEATS_WARNED and isinstance(conversation.messages[-1], ToolMessage):
                self.warn_of_repeats()
            else:
                await self.call_model()

    async def call_model(self) -> None:
        """Get the model's next reply, or else make room for it."""
        request = await self.registry.request(self.ctx)
        if await self.compactor.make_room(request):
            return
        try:
            await ModelRequestStep(self.scope, self.ctx, self.conversation).run(request)
        except ContextOverflowError as error:
            await self.compactor.overflowed(request, str(error))

    async def run_tool_calls(self) -> None:
        """Send the last reply's calls through the gateway, all at once, so that their questions are asked together.

        Reads and composites run side by side. A write waits for the calls before it and holds back those after it.
        """
        if self.registry.stale:
            await self.registry.refresh(self.ctx)
            await self.wait_for_missing_tools()
        self.corrections = 0
        earlier: list[asyncio.Task[None]] = []
        writes: list[asyncio.Task[None]] = []
        async with asyncio.TaskGroup() as group:
            for position, (path, call) in enumerate(self.conversation.calls.items()):
                name = self.registry.name_for(self.scope.state.calls[path])
                tool = self.registry.find(replace(call, name=name), position)
                after = tuple(earlier if tool.alone else writes)
                earlier.append(group.create_task(self.calls.run_call(self.scope.at(path), tool, call, after)))
                if tool.alone:
                    writes.append(earlier[-1])

    async def wait_for_missing_tools(self) -> None:
        """Neither a question nor a workflow's progress is lost because a tool is missing just now."""
        for call in (self.scope.state.calls[path] for path in self.conversation.calls):
            if would_lose_work(call) and self.registry.name_for(call) not in self.registry:
                await self.scope.supervisor.halt_with(self.scope.path, missing_tool_failure(call.tool))

    def parse_answer(self, answer: Reply) -> Any:
        """Return the answer's value. Raises ValueError, worded for the model, if it is of no use."""
        check_not_truncated(answer)
        if not answer.text.strip():
            raise ValueError("The reply was empty.")
        return self.spec.output.extract(answer.final_text) if self.spec.output else answer.text

    def ask_for_correction(self, problem: str, *, by_validator: bool) -> None:
        retries = MAX_CORRECTIONS if self.spec.retries is None else self.spec.retries
        if self.corrections + self.conversation.rejections >= retries:
            advice = f" {TRUNCATION_ADVICE}" if self.conversation.cut_off_at else ""
            tries = f"{retries + 1} tries" if retries else "1 try"
            raise AgentStoppedError(f"The model gave no usable answer in {tries}. {problem}{advice}")
        if not by_validator:
            self.corrections += 1
        self.nudge(f"{problem} Answer again.", by_validator=by_validator)

    def warn_of_repeats(self) -> None:
        repeated = f"the same call {self.conversation.repeats} times with the same result"
        if self.conversation.repeats >= REPEATS_STOPPED:
            raise AgentStoppedError(f"The model repeated {repeated}, so it was stopped.", "limit")
        self.nudge(f"You have repeated {repeated}. Do something else, or give your answer, or you will be stopped.")

    def nudge(self, text: str, *, by_validator: bool = False) -> None:
        message = InputReceived(f"[{text}]", nudge=True, by_validator=by_validator or None)
        self.scope.journal.record(message, self.scope.path)


async def check_strategy(scope: RunScope) -> None:
    """Another strategy would begin the work again, and repeat its writes."""
    conversation = scope.state.conversation(scope.path)
    strategy = scope.spec.strategy
    remedy = None
    advice = ""
    if conversation.workflow and conversation.workflow.name not in (strategy.name, *strategy.aliases):
        began = f"the strategy {conversation.workflow.name}"
        if strategy.workflow:
            remedy = f'aliases=["{conversation.workflow.name}"]'
            advice = f" If the workflow was only renamed, give it {remedy}."
    elif strategy.workflow and conversation.turns and not (conversation.workflow or conversation.workflow_result):
        began = "a plain loop"
    else:
        return
    reason = f"This run began under {began}, so it cannot go on under {strategy.name}. Change it back, and resume."
    await scope.supervisor.halt_with(
        scope.path, RunFinished("failed", error=reason + advice, cause="code", remedy=remedy)
    )


async def run_workflow(scope: RunScope) -> Any:
    """Put the conversation's requests to the agent's workflow, until none is left. Returns the last answer."""
    supervisor = scope.supervisor
    conversation = scope.state.conversation(scope.path)
    while True:
        await supervisor.flush_and_take_inbox()
        if conversation.workflow:
            await _run_workflow_turn(scope.at(conversation.workflow.path), conversation.request_text)
        elif conversation.inbox:
            await deliver_input(scope)
        elif conversation.refusal:
            raise AgentStoppedError(conversation.refusal)
        elif conversation.workflow_result and (conversation.answer or not conversation.requests):
            return conversation.workflow_result.output
        else:
            start = StrategyStarted(scope.spec.strategy.name, scope.spec.strategy.takes_messages)
            supervisor.journal.record(start, EventPath(scope.path).turn(conversation.turns + 1))


async def _run_workflow_turn(turn: RunScope, goal: str) -> None:
    supervisor = turn.supervisor
    workflow = turn.spec.strategy.workflow
    assert workflow
    with supervisor.branch(turn.path), supervisor.interruptible(turn.path):
        returned = await turn.new_context().run_workflow(lambda ctx: workflow(ctx, goal), turn.spec.strategy.settings)
        output = checked_json_value(returned, "The answer")
    if turn.spec.output:  # Before it is recorded, so that a mended workflow can answer again.
        turn.spec.output.check_keeps_type(returned, output)
    with supervisor.branch(turn.path):  # No model is there to send it back to, so `Retry` fails the run.
        output = await validated_answer(turn.spec, turn.new_context(), output)
    supervisor.raise_if_stopping()
    answer = supervisor.journal.record(StrategyFinished(output), turn.path)
    supervisor.event_bus.publish_live(TextDelta(as_text(answer.output), turn.spec.name, path=turn.path))


async def deliver_input(scope: RunScope) -> None:
    """Waiting input joins the conversation in one event, as the plugins have left it. No model sees a refused text."""
    spec = scope.spec
    plugins = () if spec.is_worker else spec.plugins
    if EventPath(scope.path).is_root:  # The first agent's plugins still bind after a handoff.
        plugins = scope.hooks.plugins
    hooks = [plugin.prepare_input for plugin in plugins if overrides(plugin, "prepare_input")]
    replaced: dict[int, str] = {}
    refused: list[int] = []
    refusal = None
    for item in scope.state.conversation(scope.path).inbox:  # It may grow while a plugin decides.
        if item.nudge or not hooks:
            continue
        text = item.text
        refusal = None
        try:
            for hook in hooks:
                text = checked_text(await hook(scope.new_context(), text) or text, "What a plugin returned")
        except Exception as error:
            text = REFUSED
            refusal = scope.supervisor.describe_user_error(scope.path, error)
            refused.append(item.seq)
        if text != item.text or refusal is not None:
            replaced[item.seq] = text
    input_page = spec.max_input_chars if spec.takes_long_input else None
    delivery = InputDelivered(spec.max_text_chars, replaced, refusal, tuple(refused) if replaced else None, input_page)
    scope.journal.record(delivery, scope.path)
