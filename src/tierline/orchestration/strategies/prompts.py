"""Prompt parts and agent specs for strategies. The model sees nothing of the conversation but these prompts."""

import re
from dataclasses import replace

from tierline.capabilities.builtin.todos import WRITE_TODOS
from tierline.core.context import AgentSpec
from tierline.core.messages import Attachment
from tierline.core.output import OutputSchema
from tierline.foundation.text.choice_list import format_choice_list
from tierline.orchestration.kernel import compaction
from tierline.orchestration.kernel.tool_registry import ToolRegistry
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.workflows.context import RunContext

MAX_ROOM = 120_000  # Characters of one prompt.
DEFAULT_WINDOW = 32_000  # Tokens, for a model whose window is not known.
_ASSIGNMENT = re.compile(r"^Your (?:step|question) is[ \d]*: (.*)", re.MULTILINE)


def max_prompt_chars(ctx: RunContext) -> int:
    """The characters that one prompt may have: about half of the window."""
    return min(MAX_ROOM, 2 * (ctx.spec.model.window or DEFAULT_WINDOW))


def parent_conversation(ctx: RunContext) -> Conversation:
    return ctx.supervisor.state.conversation(ctx.path.rpartition("/")[0])


def request_section(ctx: RunContext, goal: str) -> str:
    """The goal, after the conversation that led to it."""
    thread = parent_conversation(ctx)
    earlier = compaction.clipped_transcript(thread.messages[: -len(thread.requests)], max_prompt_chars(ctx) // 4)
    asked = f"<request>\n{goal}\n</request>"
    return f"<earlier_conversation>\n{earlier}\n</earlier_conversation>\n\n{asked}" if earlier else asked


def step_line(id: int, task: str) -> str:
    return f"Your step is {id}: {task}"


def question_line(question: str) -> str:
    return f"Your question is: {question}"


def extract_assignment(prompt: str) -> str | None:
    """The part of a strategy's prompt that a person would want shown, if any. None if it is no strategy's prompt."""
    return "".join(_ASSIGNMENT.findall(prompt)[-1:]) if prompt.startswith("<") else None


def request_files(ctx: RunContext) -> list[Attachment]:
    return [file for item in parent_conversation(ctx).requests for file in item.files]


def agent_without_tools(ctx: RunContext, output: OutputSchema | None = None) -> AgentSpec:
    """The agent with its instructions, and no tools."""
    return AgentSpec(ctx.agent, ctx.spec.model, ctx.spec.instructions, output=output, max_result_chars=None)


def agent_with_tools(ctx: RunContext, output: OutputSchema | None = None) -> AgentSpec:
    """The agent with its tools. The todo list is the strategy's to keep."""
    return replace(ctx.worker(output), tools=[found for found in ctx.spec.tools if found.name != WRITE_TODOS])


async def tools_section(ctx: RunContext, agent: AgentSpec) -> str:
    with ctx.busy():  # Servers may have to start.
        registry = ToolRegistry(
            replace(agent, tool_search_threshold=None), Conversation(), ctx.path, ctx.supervisor.state.without
        )
        offered = (await registry.request(ctx)).tools
    lines = format_choice_list({spec.name: spec.description.strip().partition("\n")[0] for spec in offered})
    return f"<tools>\n{compaction.clip(lines, max_prompt_chars(ctx) // 4) or 'None.'}\n</tools>"
