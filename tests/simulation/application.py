"""The agents under simulation. They are careless: the model and the workflows retry what has failed."""

import asyncio
import json
import sys
from contextlib import suppress
from functools import cache

import msgspec

from tests.simulation.outside import TIMEOUT, Payment
from tierline import Agent, Budget, Code, Context, ModelError, Plugin, Policy, Rule, ToolError, tool, workflow
from tierline.core.messages import ModelLimits, ModelStreamHandler, Reply, ToolMessage, Usage, UserMessage
from tierline.testing import Scripted, call

RETRIES = 2
STEPS = 40
USD_PER_DAY = 1.0
TENANT_USD_PER_DAY = 1.2
USD_PER_TOKEN = 1e-4
REPLY_TOKENS = 1000
POLICY = Policy(
    rules=[Rule("ask", tool="wire", approver="finance"), Rule("limit", tool="pay_queued", at_once=1)],
)


def goal(user, plan, tenant=None):
    return json.dumps({"user": user, **({"tenant": tenant} if tenant else {}), "plan": plan})


def this_process():
    return asyncio.get_running_loop().process


def identity(ctx):
    return ctx._scope.state.nonce


def flatten(step):
    return [one for part in step["steps"] for one in flatten(part)] if step["do"] == "together" else [step]


def as_call(step):
    match step["do"]:
        case "write":
            return call(step["tool"], ref=step["ref"], cents=500)
        case "agent":
            return call("helper", task=goal("", step["steps"]))
        case "flow":
            return call("flow", task=goal("", step["steps"]))
        case "exit":
            return call("flow", task=goal("", [step]))
        case "script":
            calls = ", ".join(f"{one['tool']}(ref={one['ref']}, cents=500)" for one in step["steps"])
            return call("run_code", code=f"import asyncio\nawait asyncio.gather({calls})")
    return call(step["do"])


def think(history):
    """Carries out the latest goal, a step to a turn, and makes a failed write again unless that was denied."""
    start = max(n for n, one in enumerate(history) if isinstance(one, UserMessage) and one.text.startswith("{"))
    plan = json.loads(history[start].text)["plan"]
    replies = [one for one in history[start:] if isinstance(one, Reply) and one.tool_calls]
    turns = [reply.text for reply in replies]
    if replies and turns[-RETRIES:] != ["Again."] * RETRIES:
        results = {one.call_id: one for one in history[start:] if isinstance(one, ToolMessage)}
        failed = [made for made in replies[-1].tool_calls if "ref" in made.arguments and results[made.id].failed]
        if again := [call(one.name, **one.arguments) for one in failed if "denied" not in results[one.id].text]:
            return ["Again.", *again]
    done = len(turns) - turns.count("Again.")
    return [as_call(one) for one in flatten(plan[done])] if done < len(plan) else "Done."


class MeteredModel(Plugin):
    """Charges for each reply, also for one that breaks off. As a plugin, it learns whose request it is."""

    name, window, secrets = "metered", None, ()

    def __init__(self, process):
        self.outside = process.outside
        self.process = process
        self.users = {}

    async def around_model(self, ctx, request, proceed):
        self.users[asyncio.current_task()] = (ctx.tenant, ctx.user)
        return await proceed(request)

    async def reply(self, request, listener):
        tenant, user = self.users.pop(asyncio.current_task())
        while True:
            days = {self.outside.today()}
            most = await listener.attempt(
                self.name, ModelLimits(lambda u: u.output_tokens * USD_PER_TOKEN, REPLY_TOKENS)
            )
            days.add(self.outside.today())
            tokens = min(most or REPLY_TOKENS, REPLY_TOKENS)
            if self.process.alive and len(days) == 1:  # Across a jump of the clock, nobody can say which day it was.
                self.outside.charge(tenant, user, days.pop(), tokens * USD_PER_TOKEN)
            await asyncio.sleep(0.01)
            if not self.outside.broken_streams[user]:
                break
            self.outside.broken_streams[user] -= 1
            error = ModelError("The stream broke off.", kind="transport")
            error.unmetered = True
            await listener.failed(error)
        reply = await Scripted(think).reply(request, ModelStreamHandler())
        return msgspec.structs.replace(reply, usage=Usage(10, tokens, tokens * USD_PER_TOKEN))


def plain_tools(express_by_default):

    def write(name, **options):
        async def pay(ctx: Context, ref: int, cents: int, express: bool = express_by_default) -> str:
            arguments = {"ref": ref, "cents": cents, "express": express}
            payment = Payment(identity(ctx), ctx.path, name, ref, arguments, ctx.idempotency_key, ctx.tenant)
            return await this_process().outside.pay(this_process(), payment)

        return tool(pay, name=name, timeout=TIMEOUT, **options)

    async def find(ctx: Context):
        await asyncio.sleep(0.02)
        return this_process().outside.find(ctx.idempotency_key)

    @tool(effect="read")
    async def read(seconds: float = 0.2) -> str:
        await asyncio.sleep(seconds)
        return "Read."

    @tool(effect="read", timeout=1)
    async def deaf() -> str:
        while this_process().alive:
            try:
                await asyncio.sleep(0.5)
            except asyncio.CancelledError:
                continue
        return "Dead."

    writes = [write("pay"), write("pay_checked", reconcile=find, concurrent=True), write("wire")]
    return [*writes, write("pay_queued", concurrent=True), read, deaf]


class Workflows:
    def __init__(self):
        self.targets = {"flow": self.flow, "helper": self.helper, "sign_off": self.sign_off}

    @workflow
    async def helper(self, ctx: Context, task: str) -> str:
        return await ctx.run_agent("agent", task)

    @workflow
    async def flow(self, ctx: Context, task: str) -> str:
        goals = task.split("\n\n")  # Messages that waited together are one task.
        await self.in_order(ctx, "s", [step for one in goals for step in json.loads(one)["plan"]])
        return "Done."

    @workflow
    async def sign_off(self, ctx: Context, ref: int) -> bool:
        return await ctx.confirm("ok", f"Confirm {ref}?")

    async def in_order(self, ctx, key, steps):
        for number, step in enumerate(steps):
            await self.take(ctx, f"{key}.{number}", step)

    async def take(self, ctx, key, step):
        match step["do"]:
            case "together":
                await asyncio.gather(*(self.take(ctx, f"{key}.{n}", one) for n, one in enumerate(step["steps"])))
            case "confirm":
                if await self.confirm(ctx, key, step):
                    await self.in_order(ctx, key, step["steps"])
            case "sleep":
                await ctx.sleep(key, step["seconds"])
            case "race":
                await self.race(ctx, key, step)
            case "exit":
                sys.exit(2)
            case _:
                await self.call(ctx, key, step)

    async def call(self, ctx, key, step):
        made = as_call(step)
        target = self.targets.get(made.name, made.name)
        for attempt in range(1 + RETRIES if step["do"] == "write" else 1):
            try:
                return await ctx.call(f"{key} try {attempt}", target, **made.arguments)
            except ToolError as error:
                if error.outcome == "denied":
                    break
        return None

    async def confirm(self, ctx, key, step):
        if not step["helper"]:
            return await ctx.confirm(key, f"Confirm {step['ref']}?")
        try:
            return await ctx.call(key, self.targets["sign_off"], ref=step["ref"])
        except ToolError:
            return False

    async def race(self, ctx, key, step):
        async def quote(name, depth, seconds):
            if depth:
                return (await asyncio.gather(quote(name, depth - 1, seconds)))[0]
            with suppress(ToolError):
                await ctx.call(f"{key} {name}", "read", seconds=seconds)
            return name

        racing = [asyncio.create_task(quote("deep", step["depth"], 0.1 * step["lead"]))]
        racing.append(asyncio.create_task(quote("flat", 0, 0.07)))
        winner, _ = [await one for one in asyncio.as_completed(racing)]
        this_process().outside.winners[identity(ctx), ctx.path, step["ref"]].add(winner)


@cache
def all_tools(express_by_default):
    flows, tools = Workflows().targets, plain_tools(express_by_default)
    return [flows["flow"], flows["helper"], *tools, Code(tools[:4])]


def build_agents(process, store, release, has_tenants):
    """Each release turns the default of `express` round."""
    tools = all_tools(release % 2 == 1)
    common = {"tools": tools, "policy": POLICY, "store": store}
    metered, budget = MeteredModel(process), Budget(steps=STEPS)
    caps = Budget(steps=STEPS, usd_per_day=USD_PER_DAY, tenant_usd_per_day=TENANT_USD_PER_DAY if has_tenants else None)
    return [
        Agent(Scripted(think), name="loop", budget=budget, **common),
        Agent(Scripted(think), name="workflow", strategy=tools[0], budget=budget, **common),
        Agent(metered, name="metered", plugins=[metered], budget=caps, **common),
    ]
