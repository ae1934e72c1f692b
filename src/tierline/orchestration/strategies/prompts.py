"""Parts of the prompts that strategies write. Their models see nothing of the conversation but these prompts."""

from tierline.core.context import AgentSpec, Context
from tierline.core.transcripts import clip, clipped_transcript
from tierline.foundation.text.choice_list import format_choice_list

MAX_ROOM = 120_000  # Characters of one prompt.
DEFAULT_WINDOW = 32_000  # Tokens, for a model whose window is not known.


def max_prompt_chars(ctx: Context) -> int:
    """About half of the window."""
    return min(MAX_ROOM, 2 * (ctx.context_window or DEFAULT_WINDOW))


def request_section(ctx: Context, goal: str) -> str:
    """The goal, after the conversation that led to it."""
    earlier = clipped_transcript(ctx.conversation().earlier, max_prompt_chars(ctx) // 4)
    asked = f"<request>\n{goal}\n</request>"
    return f"<earlier_conversation>\n{earlier}\n</earlier_conversation>\n\n{asked}" if earlier else asked


async def tools_section(ctx: Context, agent: AgentSpec) -> str:
    tools = await ctx.list_tools(agent)
    lines = format_choice_list({tool.name: tool.description.strip().partition("\n")[0] for tool in tools})
    return f"<tools>\n{clip(lines, max_prompt_chars(ctx) // 4) or 'None.'}\n</tools>"
