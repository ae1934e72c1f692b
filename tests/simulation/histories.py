"""Makes a history from a seed: commands and faults in order, as plain JSON, so that it can be shrunk and printed.

A goal is a *plan*, which the model and the workflows carry out. Each write has a `ref`, and is to happen once.
"""

import itertools
import random

from tests.simulation.releases import CHANGES

USERS = ("clerk", "buyer")
TENANTS = ("north", "north", "south", "south", None)
SESSIONS = ("a", "b", "c")
SERVERS = 2
BLOCK = 2000  # Seeds in a row whose histories are of one kind.
PAUSES = (0, 0, 0.002, 0.02, 0.1, 0.3, 1, 3)
WRITES = ("pay", "pay_checked", "pay_queued", "wire")
# What becomes of each attempt at a write. One that is not listed succeeds.
FATES = ("ok", "slow", "slow", "refused", "reset", "gateway", "wrapped", "grouped", "timeout", "lost")
WEIGHTS = {
    "send": 4,
    "run": 2,
    "answer": 14,
    "resume": 3,
    "cancel": 2,
    "fork": 4,
    "follow": 1,
    "prune": 1,
    "kill": 4,
    "fail_append": 2,
    "freeze": 2,
    "drain": 2,
    "deploy": 2,
    "clock": 1,
}
TENANT_WEIGHTS = {"send": 6, "intrude": 8, "list": 3, "erase": 1}
FEATURES = ("signals", "background", "deploys", "retries", "undo")
SIGNALS = ("paid", "paid", "shipped")
ROLES = ("user", "approver", "admin")
COMMANDS = ("send", "answer", "cancel", "resume", "fork", "result", "events", "follow")


def has_tenants(seed):
    """A quarter of the seeds, ten in a row, so that they meet every store. Their hubs also notify."""
    return seed // 10 % 4 == 3


def is_long_running(seed):
    """Seeds 2,000 to 3,999, 6,000 to 7,999 and so on have signals, background calls, new code, retries and undo."""
    return seed // BLOCK % 2 == 1


def generate(seed):
    generator = LongRunningGenerator if is_long_running(seed) else HistoryGenerator
    return generator(random.Random(seed), has_tenants(seed)).history()


class HistoryGenerator:
    """Each history uses only some of the features, so that those meet often."""

    agents = ("loop", "loop", "workflow")

    def __init__(self, chance, has_tenants):
        self.chance = chance
        self.has_tenants = has_tenants
        self.refs = itertools.count(1)
        self.operations = self.some(WEIGHTS, 0.6) | {"send": 3, "answer": 10}
        self.steps = self.some({"together": 3, "agent": 2, "flow": 4, "read": 1}, 0.7) | {"write": 4}
        self.steps |= self.some({"script": 2, "exit": 1, "deaf": 1}, 0.08)
        self.flow_steps = self.some({"confirm": 8, "sleep": 2, "race": 2}, 0.7)
        self.writes = list(self.some(dict.fromkeys(WRITES), 0.6)) or ["wire"]
        self.sessions = SESSIONS[: chance.choice((1, 1, 2, 3))]
        self.is_metered = chance.random() < (0.3 if has_tenants else 0.15)
        if has_tenants:
            self.operations |= TENANT_WEIGHTS

    def some(self, choices, share):
        return {name: weight for name, weight in choices.items() if self.chance.random() < share}

    def pick(self, weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def history(self):
        rest = [self.operation(self.pick(self.operations)) for _ in range(self.chance.randint(4, 20))]
        return [self.operation("send"), *rest]

    def operation(self, name):
        chance = self.chance
        fields = {"op": name, "pause": chance.choice(PAUSES), "server": chance.randrange(SERVERS)}
        if self.has_tenants:
            fields["tenant"] = chance.choice(TENANTS)
        match name:
            case "send" | "run":
                agent = "metered" if self.is_metered else chance.choice(self.agents)
                plan = self.plan(2, in_flow=agent in ("workflow", "saga"))
                fields |= {"session": chance.choice(self.sessions), "user": chance.choice(USERS), "agent": agent}
                fields |= {"plan": plan, "broken_streams": chance.choice((0, 0, 2, 5)) if self.is_metered else 0}
            case "answer":
                verdicts = chance.choices(("approve", "edit", "deny"), (6, 2, 2), k=chance.choice((1, 1, 1, 2)))
                fields |= {"which": chance.randrange(12), "verdicts": verdicts, "hub": chance.random() < 0.7}
            case "resume" | "cancel" | "follow" | "prune" | "erase":
                fields |= {"which": chance.randrange(12)}
            case "intrude":
                fields |= {"which": chance.randrange(12), "role": chance.choice(ROLES)}
                fields |= {"command": chance.choice(COMMANDS)}
            case "list":
                fields |= {"user": chance.choice(USERS), "role": chance.choice(ROLES)}
            case "fork":
                fields |= {"which": chance.randrange(12), "offset": chance.choice((0, 0, 0, 1, 2, -1, -4, -9))}
                fields |= {"after": chance.choice((None, "question.answered", "question.answered", "tool.started"))}
                fields |= {"by": chance.choice(("owner", "admin", "program", "program"))}
            case "kill" | "fail_append":
                fields |= {"appends": chance.choice((None, *range(12))) or 0, "stored": chance.random() < 0.5}
                fields |= {"at_once": name == "kill" and chance.random() < 0.3}
            case "freeze":
                fields |= {"seconds": chance.choice((0.5, 3, 12, 12)), "at_question": chance.random() < 0.6}
            case "clock":
                fields |= {"error": chance.choice((3600, -3600, 86_400, 30)), "seconds": chance.choice((0.05, 1, 5))}
        return fields

    def plan(self, depth, *, in_flow):
        return [self.step(depth, in_flow=in_flow) for _ in range(self.chance.randint(1, 3))]

    def step(self, depth, *, in_flow):
        kind = self.pick(self.steps | self.flow_steps if in_flow else self.steps) if depth else "write"
        return self.step_of(kind, depth, in_flow=in_flow)

    def step_of(self, kind, depth, *, in_flow):
        chance = self.chance
        match kind:
            case "write":
                return self.write()
            case "together":
                return {
                    "do": kind,
                    "steps": [self.step(depth - 1, in_flow=in_flow) for _ in range(chance.randint(2, 3))],
                }
            case "agent" | "flow":
                return {"do": kind, "steps": self.plan(depth - 1, in_flow=kind == "flow")}
            case "script":
                return {"do": kind, "steps": [self.write() for _ in range(chance.randint(1, 3))]}
            case "confirm":
                steps = self.plan(depth - 1, in_flow=True)
                return {"do": kind, "ref": next(self.refs), "helper": chance.random() < 0.4, "steps": steps}
            case "sleep":
                return {"do": kind, "seconds": chance.choice((0.05, 2, 7))}
            case "race":
                return {"do": kind, "ref": next(self.refs), "depth": chance.choice((0, 3, 30)), "lead": chance.random()}
        return {"do": kind}

    def write(self):
        fates = self.chance.choices(FATES, k=self.chance.choice((0, 1, 1, 2)))
        return {"do": "write", "tool": self.chance.choice(self.writes), "ref": next(self.refs), "fates": fates}


class LongRunningGenerator(HistoryGenerator):
    def __init__(self, chance, has_tenants):
        super().__init__(chance, has_tenants)
        self.steps.pop("script", None)
        self.features = list(self.some(dict.fromkeys(FEATURES), 0.4)) or [chance.choice(FEATURES)]
        if "signals" in self.features:
            self.agents = (*self.agents, "workflow")
            self.operations |= {"signal": 14}
            self.steps |= {"flow": 4}
            self.flow_steps |= {"wait": 12}
        if "background" in self.features:
            self.operations |= {"chat": 6}
            self.steps |= self.some({"flow_later": 4, "colleague": 3}, 0.7)
            self.writes += ["pay_later", "wire_later", "wire_later"]
        if "deploys" in self.features:
            self.agents = (*self.agents, "workflow")
            self.operations |= {"change_code": 10, "resume": 3}
            self.steps |= {"flow": 6}
            self.flow_steps |= {"confirm": 4, "sleep": 2}
            self.writes += ["wire", "pay"]
        if "retries" in self.features:
            self.operations |= {"retry": 5, "job": 2, "job_again": 4}
            self.flow_steps |= {"check": 4}
            self.writes += ["pay_retried", "top_up"]
        if "undo" in self.features:
            self.agents = (*self.agents, "saga")
            self.operations |= {"undo": 6}
            self.steps |= {"saga": 4}
            self.flow_steps |= {"check": 4}
            self.writes += ["pay"]

    def operation(self, name):
        chance = self.chance
        fields = super().operation("run" if name == "job" else name) | {"op": name}
        match name:
            case "signal":
                fields |= {"which": chance.randrange(12), "name": chance.choice(SIGNALS)}
                fields |= {"to": chance.choice(("id", "id", "id through a hub", "any", "any", "any"))}
                fields |= {"key": chance.choice((None, "a", "b", "c")), "copies": chance.choice((1, 1, 2))}
                fields |= {"is_malformed": chance.random() < 0.15}
            case "kill" | "fail_append" if "signals" in self.features and chance.random() < 0.5:
                fields |= {"in_mailbox": True, "appends": chance.randrange(6)}
            case "chat" | "retry" | "job_again":
                fields |= {"which": chance.randrange(12), "hub": chance.random() < 0.6}
            case "undo":
                fields |= {"which": chance.randrange(12), "hub": chance.random() < 0.5}
                fields |= {"run": chance.choice((None, None, None, 1, 2))}
            case "change_code":
                fields |= {"change": chance.choice((*CHANGES, *["careless rename", "rollback"] * 2))}
        return fields

    def step(self, depth, *, in_flow):
        if not depth and in_flow and self.chance.random() < 0.4:
            for kind in self.chance.sample(("wait", "check"), 2):
                if kind in self.flow_steps:
                    return self.step_of(kind, 0, in_flow=True)
        return super().step(depth, in_flow=in_flow)

    def step_of(self, kind, depth, *, in_flow):
        chance = self.chance
        match kind:
            case "saga" | "flow_later" | "colleague":
                return {"do": kind, "steps": self.plan(depth - 1, in_flow=kind != "colleague")}
            case "check":
                return {"do": kind, "ref": next(self.refs), "failures": chance.choice((1, 2, 2, 3, 99))}
            case "wait":
                step = {"do": kind, "ref": next(self.refs), "name": chance.choice(SIGNALS)}
                step |= {"timeout": chance.choice((None, None, None, 0.1, 2, 7)), "is_typed": chance.random() < 0.6}
                step |= {"patience": chance.choice((None, None, None, None, 0.3, 7))}
                return step | {"steps": self.plan(depth - 1, in_flow=True) if depth else []}
        return super().step_of(kind, depth, in_flow=in_flow)

    def write(self):
        step = super().write()
        if "retries" in self.features:
            step["fates"][:0] = ["refused"] * self.chance.choice((0, 0, 1, 3))
        if "undo" in self.features:
            step["refund_fates"] = self.chance.choices(FATES, k=self.chance.choice((0, 0, 1, 2)))
        return step


def walk(plan, confirms=()):
    """Each step of a plan, with the refs of the confirmations that it lies behind."""
    for step in plan:
        yield step, confirms
        yield from walk(step.get("steps", ()), (*confirms, step["ref"]) if step["do"] == "confirm" else confirms)
