"""The memory tools. Whose notes they reach is decided by the run, never by an argument."""

from collections.abc import Sequence
from datetime import UTC, datetime

from tierline.capabilities.function_tools import tool
from tierline.capabilities.memory.search import has_words, note_similarities, rank_notes
from tierline.core.context import Context
from tierline.core.errors import ToolError
from tierline.core.tools import Tool
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.system.concurrency import run_in_thread

MAX_NOTE = 2000  # Characters in a note, or in a query.
MAX_RECALLED = 100


class Memory:
    """The tools `remember`, `recall` and `forget`. Notes lie in the agent's store, and belong to the run's `user`.

    Args:
        embedder: An `Embedder` or its name, to recall by meaning as well as by keywords.

    Example:
        agent = Agent(model, tools=[Memory()])
        await agent.run("Remember that I order from the north depot.", user="clerk")
    """

    def __init__(self, *, embedder: Embedder | str | None = None) -> None:
        self._embedder = Embedder(embedder) if isinstance(embedder, str) else embedder
        by = "meaning or keywords" if self._embedder else "keywords"
        description = f"Find notes from earlier conversations by {by}. With no query, list the latest."
        self._tool = tool(self._recall, name="recall", description=description, effect="read", private=True)

    @property
    def secrets(self) -> Sequence[str]:
        return self._embedder.secrets if self._embedder else ()

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The tools `remember`, `recall` and `forget`."""
        return [remember.as_tool(), self._tool.as_tool(), forget.as_tool()]

    async def _recall(self, ctx: Context, query: str = "", limit: int = 10) -> str:
        if len(query) > MAX_NOTE:
            raise ToolError(f"The query is longer than {MAX_NOTE:,} characters. Give a few keywords.")
        if not 1 <= limit <= MAX_RECALLED:
            raise ToolError(f"Give a limit from 1 to {MAX_RECALLED}.")
        if not (notes := await ctx.notes.read(ctx.user)):
            return "There are no notes."
        cosines = None
        if self._embedder and has_words(query):
            cosines = await note_similarities(ctx.notes, ctx.user, notes, query, self._embedder)
        if not (found := await run_in_thread(lambda: rank_notes(notes, query, cosines))):
            return "No note has those words. Try others, or no query for the latest notes."
        if tainted := next((note for note in found[:limit] if note.taint), None):
            ctx.mark_untrusted(f"note {tainted.number}, which was written after {tainted.taint}")
        lines = [f"Note {note.number} ({note.written:%Y-%m-%d}): {note.text}" for note in found[:limit]]
        if len(found) > limit:
            lines.append(f"({len(found) - limit:,} more. Use other keywords, or a higher limit.)")
        return "\n".join(lines)


@tool(effect="idempotent")
async def remember(ctx: Context, text: str) -> str:
    """Keep one fact for later conversations with this user."""
    if not (text := " ".join(text.split())):  # On one line, a note cannot pass for several.
        raise ToolError("The note is empty. Give the fact to keep.")
    if len(text) > MAX_NOTE:
        raise ToolError(f"The note has {len(text):,} characters, and the limit is {MAX_NOTE:,}. Shorten or split it.")
    number = await ctx.notes.add(ctx.user, ctx.idempotency_key, text, datetime.now(UTC), ctx.taint)
    return f"Kept as note {number}."


@tool(effect="idempotent")
async def forget(ctx: Context, number: int) -> str:
    """Delete a note, by the number that recall shows."""
    if not await ctx.notes.remove(ctx.user, number):
        raise ToolError(f"There is no note {number}. Find its number with recall.")
    return f"Forgot note {number}."
