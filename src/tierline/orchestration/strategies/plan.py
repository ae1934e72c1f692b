"""The plan-and-execute strategy. A step starts only once all that it needs is done, and none runs twice."""

import asyncio
import graphlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from tierline.capabilities.builtin.todos import TODOS
from tierline.capabilities.function_tools import tool
from tierline.core.context import Context, Strategy
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import as_text
from tierline.core.transcripts import clip
from tierline.governance.policy.policy import Policy
from tierline.orchestration.strategies import prompts

ADOPT_PLAN_TOOL = "adopt_plan"
MAX_STEPS = 30  # Of one plan.

PLAN_PROMPT = (
    "Plan the work on this request, in as few steps as will do. Each step goes to a worker who has those tools, and "
    "who sees the results of the steps in its `needs`. Steps that do not need each other run at the same time. "
    "If no work is needed, give no steps."
)
REPLAN_PROMPT = (
    "Plan the work that is left, with new ids. Repeat nothing that was done, or whose outcome is unknown, or that a "
    "person refused. If nothing more can be done, give no steps."
)
STEP_PROMPT = (
    "Do only your step; others do the rest. Then give its result, with all that later steps need of it, and say "
    "whether it succeeded. If it did not, the result is the reason."
)
ANSWER_PROMPT = "The work has ended. Answer the request from these results. Say plainly what was not done."


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: int
    task: Annotated[str, Field(pattern=r"\S")]
    needs: list[int] = []


class Outcome(BaseModel):
    result: str
    succeeded: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The strategy "plan", with its settings. The model plans steps, and each runs once those that it needs are done.

    Args:
        review: Whether a person must approve each plan. They can edit it, or deny it with a reason to get another.
        replans: How often to plan again after a failure or a denial.
        parallel: The most steps that run at once.

    Example:
        agent = Agent(model, tools=[stock, order], strategy=Plan(review=True))
    """

    review: bool = False
    replans: int = 2
    parallel: int = 4

    def __post_init__(self) -> None:
        if not (type(self.replans) is type(self.parallel) is int and self.replans >= 0 and self.parallel > 0):
            raise UsageError("A plan's replans must be a whole number from 0, and its parallel one from 1.")

    def as_strategy(self) -> Strategy:
        return Strategy("plan", workflow=lambda ctx, goal: _PlanExecutor(self, ctx).run())


@dataclass
class _PlanExecutor:
    settings: Plan
    ctx: Context
    request: str = ""
    done: dict[int, tuple[str, str]] = field(default_factory=dict)  # The task and its result, by the step's id.
    failure_notes: list[str] = field(default_factory=list)
    todos: dict[int, dict[str, str]] = field(default_factory=dict)

    async def run(self) -> Any:
        number = 0
        failures = 0
        while failures <= self.settings.replans:
            number += 1
            ctx = self.ctx.with_prefix(f"plan{number}")
            known = len(self.failure_notes)
            self.request = prompts.request_section(ctx, await ctx.receive_messages("request"))
            steps = await self.adopt(ctx, await self.draft(ctx, first=number == 1))
            if steps is not None and await self.run_steps(ctx, steps):
                break
            failures += len(self.failure_notes) > known
        else:
            self.ctx.warn(f"The work is not complete after {failures} plans. {self.failure_notes[-1]:.300}")
        prompt = "\n\n".join([self.request, self.progress(self.done), ANSWER_PROMPT])
        writer = self.ctx.subagent(tools=False, output=self.ctx.output_type)
        return await self.ctx.delegate("answer", writer, prompt, self.ctx.conversation().files, title="")

    async def draft(self, ctx: Context, *, first: bool) -> list[Any]:
        parts = [await prompts.tools_section(ctx, ctx.subagent()), self.request]
        parts += [PLAN_PROMPT] if first else [self.progress(self.done), PLAN_PROMPT, REPLAN_PROMPT]
        planner = ctx.subagent(tools=False, output=_plan_type(self.done))
        try:
            plan = await ctx.delegate("draft", planner, "\n\n".join(parts), ctx.conversation().files, title="")
            return list(plan["steps"])
        except ToolError as error:
            ctx.warn(f"No plan could be made{', so the request is one step' if first else ''}. {error}")
            return [{"id": 1, "task": "Do all that the request asks."}] if first else []

    async def adopt(self, ctx: Context, draft: list[Any]) -> list[Step] | None:
        """The plan passes the gateway, so policy can ask about it and a person can edit it, as with any call."""
        if not draft:
            return []

        async def adopt_plan(steps: list[Step]) -> list[Step]:
            return steps

        adopt_plan.__annotations__["steps"] = _steps_type(self.done)
        asking = ctx.with_policy(Policy(ask=[ADOPT_PLAN_TOOL])) if self.settings.review else ctx
        try:
            adopted = await asking.call("adopt", tool(adopt_plan, effect="read", name=ADOPT_PLAN_TOOL), steps=draft)
        except ToolError as error:
            self.failure_notes.append(f"The plan {as_text(draft)} was not adopted. {error}")
            return None
        return [Step(**step) for step in adopted]

    async def run_steps(self, ctx: Context, steps: list[Step]) -> bool:
        """Returns whether all the steps are done."""
        self.todos = {id: todo for id, todo in self.todos.items() if id in self.done}
        self.todos |= {step.id: {"text": step.task[:500], "status": "pending"} for step in steps}
        await ctx.record("todos", lambda: ctx.set(TODOS, list(self.todos.values())))
        slots = asyncio.Semaphore(self.settings.parallel)
        earlier = list(self.done)
        ended = {step.id: asyncio.Event() for step in steps}

        async def run_when_ready(step: Step) -> None:
            for need in (ended[id] for id in step.needs if id in ended):
                await need.wait()
            if self.done.keys() >= set(step.needs):
                async with slots:
                    await self.run_step(ctx.with_prefix(f"step{step.id}"), step, steps, [*earlier, *step.needs])
            ended[step.id].set()

        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(run_when_ready(step))
        return self.done.keys() >= ended.keys()

    async def run_step(self, ctx: Context, step: Step, steps: list[Step], shown: Collection[int]) -> None:
        # What the user has just said may change the plan, so nothing more starts before it is heard.
        if not await ctx.record("due", lambda: not ctx.conversation().has_new_messages):
            return
        await self.set_status(ctx, step, "doing")
        plan = "\n".join(f"{each.id}. {each.task}" for each in steps)
        own = f"Your step is {step.id}: {step.task}"
        parts = [self.request, f"<plan>\n{plan}\n</plan>", self.progress(shown), own, STEP_PROMPT]
        prompt = "\n\n".join(filter(None, parts))
        worker = ctx.subagent(output=Outcome)
        try:
            outcome = Outcome(**await ctx.delegate("work", worker, prompt, ctx.conversation().files, title=step.task))
        except ToolError as error:
            outcome = Outcome(result=str(error), succeeded=False)
        if outcome.succeeded:
            self.done[step.id] = (step.task, outcome.result)
        else:
            self.failure_notes.append(
                f"Step {step.id} ({step.task}) failed: {outcome.result}{_describe_side_effects(ctx)}"
            )
        await self.set_status(ctx, step, "done" if outcome.succeeded else "pending")

    async def set_status(self, ctx: Context, step: Step, status: str) -> None:
        self.todos[step.id]["status"] = status
        await ctx.record(status, lambda: ctx.set(TODOS, list(self.todos.values())))

    def progress(self, shown: Collection[int]) -> str:
        entries = [f"Step {id} ({task}) is done: {result}" for id, (task, result) in self.done.items() if id in shown]
        entries += self.failure_notes
        each = prompts.max_prompt_chars(self.ctx) // 3 // max(1, len(entries))
        text = "\n\n".join(clip(entry, max(200, each)) for entry in entries)
        return f"<results>\n{text}\n</results>" if text else ""


def _describe_side_effects(ctx: Context) -> str:
    """What a failed step did or was refused, from the journal and not from its own account."""
    lines = [
        f"\n- {call.tool} {as_text(call.arguments):.300}: {call.outcome}"
        for call in ctx.tool_calls("work")
        if call.effect in ("write", "idempotent") or call.outcome == "denied"
    ]
    return "\nIts actions, and how each ended:" + "".join(lines) if lines else ""


def _plan_type(done: Collection[int]) -> type[BaseModel]:
    return create_model("Plan", steps=(_steps_type(done), ...))


def _steps_type(done: Collection[int]) -> Any:
    def check(steps: list[Step]) -> list[Step]:
        needs = {step.id: step.needs for step in steps}
        if len(steps) > MAX_STEPS:
            raise ValueError(f"a plan may have {MAX_STEPS} steps at most")
        if len(needs) < len(steps) or needs.keys() & done:
            raise ValueError(f"each step needs an id of its own, above {max(done, default=0)}")
        if unknown := [id for ids in needs.values() for id in ids if id not in needs and id not in done]:
            raise ValueError(f"there is no step {unknown[0]} to need")
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"these steps wait for each other: {error.args[1]}") from None
        return steps

    return Annotated[list[Step], AfterValidator(check)]
