"""The loop. It keeps nothing that matters in variables: each pass reads the state and does the next thing.

So starting, resuming after a pause and resuming after a crash are the same code, for the root and for a subagent.
"""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tierline.core.events import InputReceived, ToolFinished
from tierline.core.limits import MAX_CORRECTIONS, REPEATS_STOPPED, REPEATS_WARNED
from tierline.core.messages import Reply, ToolMessage
from tierline.core.output import require_whole
from tierline.core.plugin import overrides, wrap
from tierline.core.values import plain
from tierline.orchestration.compaction import Compactor
from tierline.orchestration.delivery import deliver
from tierline.orchestration.following import check_strategy, follow
from tierline.orchestration.gateway import submit
from tierline.orchestration.registry import Registry, gone
from tierline.orchestration.run import AgentStoppedError
from tierline.orchestration.step import NoRoomError, Step

if TYPE_CHECKING:
    from tierline.orchestration.scope import Scope

MORE_ROOM = "Thinking counts towards that limit: raise max_tokens or the cap in dollars, or lower reasoning."


async def converse(scope: Scope) -> Any:
    """Take the conversation at `scope.path` to its answer, and return that as JSON."""
    plugins = () if scope.spec.part else scope.spec.plugins
    hooks = [plugin.around_run for plugin in plugins if overrides(plugin, "around_run")]
    work = partial(follow, scope) if scope.spec.strategy.workflow else _Loop(scope).run
    with scope.run.branch(scope.path):
        await check_strategy(scope)
        answer = plain(await wrap(hooks, scope, work)())
    if hooks and scope.spec.output:  # A plugin may have returned anything.
        scope.spec.output.load(answer)
    return answer


class _Loop:
    def __init__(self, scope: Scope) -> None:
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
        self.agent, self.spec = agent, self.scope.spec
        self.registry = Registry(self.spec, self.thread, self.scope.path, self.scope.run.state.without)
        self.compactor = Compactor(self.scope, self.thread)

    async def run(self) -> Any:
        thread = self.thread
        while True:
            await self.scope.run.checkpoint()
            if thread.agent != self.agent:
                self.become(thread.agent)
            if thread.calls:
                await self.act()
            elif thread.inbox:
                await deliver(self.scope)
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
            await Step(self.scope, self.thread).take(request)
        except NoRoomError as error:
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
                earlier.append(group.create_task(submit(self.scope.at(path), tool, call, after)))
                if tool.alone:
                    writes.append(earlier[-1])

    async def wait_for_missing_tools(self) -> None:
        """Neither an approval nor a workflow's progress is lost because a tool is missing just now."""
        for call in (self.scope.run.state.calls[path] for path in self.thread.calls):
            answer = call.response or call.answer
            at_stake = call.effect == "composite" or (answer and answer.approve and not call.effect)
            if at_stake and not call.result and call.tool not in self.registry:
                await self.scope.run.halt(self.scope.path, "failed", gone(call.tool))

    def read(self, answer: Reply) -> Any:
        """Return the answer's value. Raises ValueError, worded for the model, if it is of no use."""
        require_whole(answer)
        if not answer.text.strip():
            raise ValueError("The reply was empty.")
        return self.spec.output.extract(answer.final_text) if self.spec.output else answer.text

    def correct(self, problem: str) -> None:
        if self.corrections == MAX_CORRECTIONS:
            advice = f" {MORE_ROOM}" if self.thread.cut_off_at else ""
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
