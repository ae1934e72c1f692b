"""What a strategy tells the model, which sees nothing of the conversation but that."""

import re
from dataclasses import replace

from tierline.capabilities.meta import WRITE_TODOS
from tierline.core.context import AgentSpec
from tierline.core.messages import Attachment
from tierline.core.output import Output
from tierline.foundation.menus import menu
from tierline.orchestration import summaries
from tierline.orchestration.registry import Registry
from tierline.orchestration.scope import Scope
from tierline.orchestration.thread import Thread

MAX_ROOM = 120_000  # Characters of one prompt.
USUAL_WINDOW = 32_000  # Tokens, for a model whose window is not known.
_ASSIGNMENT = re.compile(r"^Your (?:step|question) is[ \d]*: (.*)", re.MULTILINE)


def room(ctx: Scope) -> int:
    """The characters that one prompt may have: about half of the window."""
    return min(MAX_ROOM, 2 * (ctx.spec.model.window or USUAL_WINDOW))


def conversation(ctx: Scope) -> Thread:
    return ctx.run.state.thread(ctx.path.rpartition("/")[0])


def request(ctx: Scope, goal: str) -> str:
    """The goal, after the conversation that led to it."""
    thread = conversation(ctx)
    earlier = summaries.transcript(thread.messages[: -len(thread.requests)], room(ctx) // 4)
    asked = f"<request>\n{goal}\n</request>"
    return f"<earlier_conversation>\n{earlier}\n</earlier_conversation>\n\n{asked}" if earlier else asked


def your_step(id: int, task: str) -> str:
    return f"Your step is {id}: {task}"


def your_question(question: str) -> str:
    return f"Your question is: {question}"


def assignment(prompt: str) -> str | None:
    """The part of a strategy's prompt that a person would want shown, if any. None if it is no strategy's prompt."""
    return "".join(_ASSIGNMENT.findall(prompt)[-1:]) if prompt.startswith("<") else None


def files(ctx: Scope) -> list[Attachment]:
    return [file for item in conversation(ctx).requests for file in item.files]


def adviser(ctx: Scope, output: Output | None = None) -> AgentSpec:
    """The agent with its instructions, and no tools."""
    return AgentSpec(ctx.agent, ctx.spec.model, ctx.spec.instructions, output=output, page=None)


def worker(ctx: Scope, output: Output | None = None) -> AgentSpec:
    """The agent with its tools. The todo list is the strategy's to keep."""
    return replace(ctx.worker(output), tools=[found for found in ctx.spec.tools if found.name != WRITE_TODOS])


async def tools(ctx: Scope, agent: AgentSpec) -> str:
    with ctx.busy():  # Servers may have to start.
        registry = Registry(replace(agent, search_past=None), Thread(), ctx.path, ctx.run.state.without)
        offered = (await registry.request(ctx)).tools
    lines = menu({spec.name: spec.description.strip().partition("\n")[0] for spec in offered})
    return f"<tools>\n{summaries.clip(lines, room(ctx) // 4) or 'None.'}\n</tools>"
