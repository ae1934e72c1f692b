"""The agents under simulation. They are careless: the model and the workflows retry what has failed."""

import asyncio
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile

import msgspec

from tests.simulation.outside import TIMEOUT, UNDO_TOOLS, Payment
from tests.simulation.releases import Release
from tierline import Agent, Budget, Code, Context, ModelError, Plugin, Policy, Rule, ToolError, tool, workflow
from tierline.core.messages import ModelLimits, ModelStreamHandler, Reply, ToolMessage, Usage, UserMessage
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.testing import Scripted, call

RETRIES = 2
STEPS = 40
USD_PER_DAY = 1.0
TENANT_USD_PER_DAY = 1.2
USD_PER_TOKEN = 1e-4
REPLY_TOKENS = 1000
OUT_OF_STOCK = "It is out of stock."
FAILED_IN_BACKGROUND = re.compile(r'\[The background call (\w+) (\{"ref".*?\}) did not succeed')
POLICY = Policy(
    rules=[
        *(Rule("ask", tool=name, approver="finance") for name in ("wire", "wire_later", "recall")),
        Rule("deny", tool="void"),
        Rule("limit", tool="pay_queued", at_once=1),
    ],
)


def goal(user, plan, tenant=None):
    return json.dumps({"user": user, **({"tenant": tenant} if tenant else {}), "plan": plan})


def this_process():
    return asyncio.get_running_loop().process


def identity(ctx):
    return ctx._scope.state.nonce


def is_dry_run(ctx):
    """A hub tries mended code on made-up values before it resumes a session."""
    return type(ctx._scope.supervisor) is not RunSupervisor


def flatten(step):
    return [one for part in step["steps"] for one in flatten(part)] if step["do"] == "together" else [step]


def as_call(step, release):
    match step["do"]:
        case "write":
            return call(release.name_of(step["tool"]), ref=step["ref"], cents=500)
        case "agent":
            return call("helper", task=goal("", step["steps"]))
        case "flow" | "saga" | "flow_later" | "colleague":
            return call(step["do"], task=goal("", step["steps"]))
        case "exit":
            return call("flow", task=goal("", [step]))
        case "script":
            calls = ", ".join(f"{one['tool']}(ref={one['ref']}, cents=500)" for one in step["steps"])
            return call("run_code", code=f"import asyncio\nawait asyncio.gather({calls})")
    return call(step["do"])


def think(release, history):
    """Carries out the latest goal, a step to a turn, and makes a failed write again unless that was denied."""
    start = max(n for n, one in enumerate(history) if isinstance(one, UserMessage) and one.text.startswith("{"))
    plan = json.loads(history[start].text)["plan"]
    replies = [one for one in history[start:] if isinstance(one, Reply) and one.tool_calls]
    turns = [reply.text for reply in replies]
    if replies and turns[-RETRIES:] != ["Again."] * RETRIES:
        results = {one.call_id: one for one in history[start:] if isinstance(one, ToolMessage)}
        failed = [made for made in replies[-1].tool_calls if "ref" in made.arguments and results[made.id].failed]
        again = [(one.name, one.arguments) for one in failed if "denied" not in results[one.id].text]
        if again := again + failed_in_background(history):
            return ["Again.", *(call(release.name_of(name), **arguments) for name, arguments in again)]
    done = len(turns) - turns.count("Again.")
    return [as_call(one, release) for one in flatten(plan[done])] if done < len(plan) else "Done."


def failed_in_background(history):
    """The writes of whose failure the model has heard since its last reply."""
    news = takewhile(lambda one: not isinstance(one, Reply), reversed(history))
    found = [FAILED_IN_BACKGROUND.match(one.text) for one in news if "denied" not in one.text]
    return [(one[1], json.loads(one[2])) for one in found if one]


class MeteredModel(Plugin):
    """Charges for each reply, also for one that breaks off. As a plugin, it learns whose request it is."""

    name, window, secrets = "metered", None, ()

    def __init__(self, process, think):
        self.think = think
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
        reply = await Scripted(self.think).reply(request, ModelStreamHandler())
        return msgspec.structs.replace(reply, usage=Usage(10, tokens, tokens * USD_PER_TOKEN))


class RequestLog(Plugin):
    """Keeps the longest request that the model was sent in each session's own conversation."""

    async def around_model(self, ctx, request, proceed):
        if ctx.path.count("/") <= 1 and this_process().alive:
            requests = this_process().outside.requests
            requests[identity(ctx)] = max(requests.get(identity(ctx), ()), request.messages, key=len)
        return await proceed(request)


@cache
def undo_hook(name):
    async def refund(ctx: Context, ref: int, cents: int) -> str:
        arguments = {"ref": ref, "cents": cents}
        payment = Payment(identity(ctx), ctx.path, name, ref, arguments, ctx.idempotency_key, ctx.tenant)
        return await this_process().outside.pay(this_process(), payment)

    return tool(refund, name=name, timeout=TIMEOUT)


@cache
def write_tools(release):
    writes = {}

    def write(name, **options):
        first_name = name.removesuffix("_later")

        async def pay(ctx: Context, ref: int, cents: int, express: bool = release.express) -> str:
            arguments = {"ref": ref, "cents": cents, "express": express}
            payment = Payment(identity(ctx), ctx.path, first_name, ref, arguments, ctx.idempotency_key, ctx.tenant)
            return await this_process().outside.pay(this_process(), payment)

        if release.is_long_running and first_name in UNDO_TOOLS:
            options["undo"] = undo_hook(UNDO_TOOLS[first_name])
        if release.name_of(name) != name:
            options["aliases"] = [name]
        writes[name] = tool(pay, name=release.name_of(name), timeout=TIMEOUT, **options)

    async def find(ctx: Context):
        await asyncio.sleep(0.02)
        return this_process().outside.find(ctx.idempotency_key)

    write("pay")
    write("pay_checked", reconcile=find, concurrent=True)
    write("wire")
    write("pay_queued", concurrent=True)
    if release.is_long_running:
        write("pay_retried", retries=2)
        write("top_up", effect="idempotent", retries=1)
        write("pay_later", background=True)
        write("wire_later", background=True)
    return writes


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


@tool(effect="read", retries=1)
async def check(number: int, failures: int) -> str:
    await asyncio.sleep(0.05)
    checks = this_process().outside.checks
    checks[number] += 1
    if checks[number] <= failures:
        raise RuntimeError(OUT_OF_STOCK)
    return "In stock."


@dataclass
class Receipt:
    number: int
    cents: int


class Workflows:
    def __init__(self, release):
        self.release = release
        renamed = release.renamed
        self.targets = {
            "flow": workflow(self.flow, renamed=renamed),
            "helper": workflow(self.helper),
            "sign_off": workflow(self.sign_off),
        }
        if release.is_long_running:
            self.targets["saga"] = workflow(self.flow, name="saga", renamed=renamed, undo_on_failure=True)
            self.targets["flow_later"] = workflow(self.flow, name="flow_later", renamed=renamed, background=True)

    async def helper(self, ctx: Context, task: str) -> str:
        return await ctx.run_agent("agent", task.replace(": ", ":  ") if self.release.is_reworded else task)

    async def flow(self, ctx: Context, task: str) -> str:
        goals = [
            one for one in task.split("\n\n") if one.startswith("{")
        ]  # Messages that waited together are one task.
        await self.in_order(ctx, self.release.key, [step for one in goals for step in json.loads(one)["plan"]])
        return "Done."

    async def sign_off(self, ctx: Context, ref: int) -> bool:
        return await ctx.confirm("ok", f"Confirm {ref}?")

    async def in_order(self, ctx, key, steps):
        for number, step in enumerate(steps):
            if self.release.takes_notes:
                await ctx.record(f"{key}.{number} note", lambda: "Noted.")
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
            case "wait":
                if await self.wait(ctx, key, step):
                    await self.in_order(ctx, key, step["steps"])
            case "check":
                await ctx.call(key, check, number=step["ref"], failures=step["failures"])
            case _:
                await self.call(ctx, key, step)

    async def call(self, ctx, key, step):
        made = as_call(step, self.release)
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

    async def wait(self, ctx, key, step):
        """With `patience`, the wait is raced against a sleep, and the loser is cancelled."""
        output = Receipt if step["is_typed"] else dict
        waiting = ctx.wait(key, step["name"], output=output, timeout=step["timeout"], trusted=True)
        racing = [asyncio.create_task(waiting)]
        if step["patience"]:
            racing.append(asyncio.create_task(ctx.sleep(f"{key} patience", step["patience"])))
        try:
            done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in racing:
                task.cancel()
        value = next(task for task in racing if task in done).result()
        if this_process().alive and not is_dry_run(ctx):
            number = value and (value.number if step["is_typed"] else value["number"])
            this_process().outside.receipts[identity(ctx), step["ref"]].add(number)
        return value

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
def all_tools(release):
    flows = Workflows(release).targets
    writes = write_tools(Release(release.is_long_running, release.express, renames_tools=release.renames_tools))
    writes = [made for name, made in writes.items() if not (release.lacks_wire and name == "wire")]
    tools = [flows["flow"], flows["helper"], *writes, read, deaf]
    if release.is_long_running:
        tools += [flows["saga"], flows["flow_later"]]
        colleague = Agent(Scripted(partial(think, release)), name="colleague", tools=tools)
        return [*tools, colleague.as_tool(background=True)]
    return [*tools, Code(writes)]


def build_agents(process, store, release, has_tenants):
    tools = all_tools(release)
    model = partial(think, release)
    common = {"tools": tools, "policy": POLICY, "store": store}
    metered, budget = MeteredModel(process, model), Budget(steps=STEPS)
    caps = Budget(steps=STEPS, usd_per_day=USD_PER_DAY, tenant_usd_per_day=TENANT_USD_PER_DAY if has_tenants else None)
    plugins = [RequestLog()] if release.is_long_running else []
    agents = [
        Agent(Scripted(model), name="loop", plugins=plugins, budget=budget, **common),
        Agent(Scripted(model), name="workflow", strategy=tools[0], budget=budget, **common),
        Agent(metered, name="metered", plugins=[metered, *plugins], budget=caps, **common),
    ]
    if release.is_long_running:
        agents.append(Agent(Scripted(model), name="saga", strategy=tools[-3], budget=budget, **common))
    return agents
