"""Input joins a conversation in one event, with what the plugins made of it. So no model ever sees a refused text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tierline.core.events import InputDelivered
from tierline.core.limits import MAX_TEXT
from tierline.core.plugin import overrides
from tierline.core.values import checked_text
from tierline.orchestration.thread import REFUSED

if TYPE_CHECKING:
    from tierline.orchestration.scope import Scope


async def deliver(scope: Scope) -> None:
    spec, replaced, refusal = scope.spec, dict[int, str](), None
    # At the root, the first agent's plugins still bind after a handoff.
    plugins = scope.hooks.plugins if "/" not in scope.path else () if spec.part else spec.plugins
    hooks = [plugin.prepare_input for plugin in plugins if overrides(plugin, "prepare_input")]
    for item in scope.run.state.thread(scope.path).inbox:  # It may grow while a plugin decides.
        if hooks and not item.nudge:
            text, refusal = item.text, None
            try:
                for hook in hooks:
                    text = checked_text(await hook(scope, text) or text, "What a plugin returned")
            except Exception as error:
                text, refusal = REFUSED, scope.run.explain(scope.path, error)
            replaced |= {item.seq: text} if text != item.text else {}
    # A character is about a quarter of a token, so one text takes at most about a quarter of the window.
    page = max(1000, min(spec.page, spec.model.window or spec.page)) if spec.page else MAX_TEXT
    scope.run.journal.record(InputDelivered(page, replaced, refusal), scope.path)
