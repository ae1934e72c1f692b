"""`Plugin`, the one extension point. A plugin wraps the gateway's stages and cannot reorder or skip them."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from tierline.core.context import Context
from tierline.core.events import AnyEvent
from tierline.core.messages import Reply, Request, ToolCall
from tierline.core.tools import ToolLike


class Plugin:
    """Hooks into an agent's runs. Override those that you need. The first plugin listed is the outermost.

    One plugin serves many sessions at once, so keep state in `ctx.get` and `ctx.set`, never on `self`.
    `prepare_call`, `around_model`, `around_tool` and `on_event` also cover the agent's subagents.

    Example:
        class Polite(Plugin):
            async def instructions(self, ctx: Context) -> str:
                return "Be polite."

        agent = Agent(model, plugins=[Polite()])
    """

    async def tools(self, ctx: Context) -> Sequence[ToolLike]:
        """More tools for the next step.

        Example:
            class Ordering(Plugin):
                async def tools(self, ctx):
                    return [order] if ctx.get("may_order") else []
        """
        return ()

    async def instructions(self, ctx: Context) -> str | None:
        """More instructions for the next step.

        Example:
            class Language(Plugin):
                async def instructions(self, ctx):
                    return f"Answer in {ctx.get('language', 'English')}."
        """
        return None

    async def prepare_input(self, ctx: Context, text: str) -> str | None:
        """Return another text for a goal or a message, or raise to refuse it. No model sees the original.

        Example:
            class HideCards(Plugin):
                async def prepare_input(self, ctx, text):
                    return re.sub("[0-9]{16}", "[card]", text)
        """
        return None

    async def prepare_call(self, ctx: Context, call: ToolCall) -> ToolCall | None:
        """Return the call with other arguments, or raise to deny it.

        It is asked again after a pause. By then the arguments are fixed, and only a denial counts.

        Example:
            class UpperCaseSku(Plugin):
                async def prepare_call(self, ctx, call):
                    if call.name == "stock":
                        return ToolCall(call.name, {"sku": call.arguments["sku"].upper()}, call.id)
        """
        return None

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Wrap the agent's work, which returns its answer. It is entered again on resume.

        Example:
            class Signature(Plugin):
                async def around_run(self, ctx, proceed):
                    return f"{await proceed()} (Stock desk)"
        """
        return await proceed()

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        """Wrap a model request. A change to the request is journalled; a change to its messages is also kept.

        Example:
            class Brief(Plugin):
                async def around_model(self, ctx, request, proceed):
                    return await proceed(request.replace(instructions=f"{request.instructions} Be brief."))
        """
        return await proceed(request)

    async def around_tool(self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        """Wrap a call that policy has cleared. `proceed` refuses a changed call, and runs a write only once.

        Example:
            class LogCalls(Plugin):
                async def around_tool(self, ctx, call, proceed):
                    result = await proceed(call)
                    print(call.name, result)
                    return result
        """
        return await proceed(call)

    async def on_event(self, event: AnyEvent) -> None:
        """Hear each journal event once it is stored. An error here is logged and harms nothing.

        Example:
            class LogUsage(Plugin):
                async def on_event(self, event):
                    if event.type == "model.finished":
                        print(event.reply.usage)
        """


class ApprovalRequiredError(Exception):
    """Raised by `prepare_call` to have a person approve `call`, whatever policy allows. Policy can still deny it."""

    def __init__(self, reason: str, call: ToolCall) -> None:
        super().__init__(reason)
        self.call = call


def overrides(plugin: Plugin, hook: str) -> bool:
    return getattr(type(plugin), hook) is not getattr(Plugin, hook)


def wrap_with_hooks(
    hooks: Sequence[Callable[..., Awaitable[Any]]], ctx: Context, inner: Callable[..., Awaitable[Any]]
) -> Callable[..., Awaitable[Any]]:
    """Nest `around_*` hooks about `inner`, the first outermost."""
    for hook in reversed(hooks):
        inner = partial(_enter, hook, ctx, inner)
    return inner


def _enter(hook: Callable[..., Awaitable[Any]], ctx: Context, proceed: object, *arguments: object) -> Awaitable[Any]:
    return hook(ctx, *arguments, proceed)
