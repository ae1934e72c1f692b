"""All that other programs rely on, as text. It has no annotations or values, which Python's versions spell apart.

To accept a change: python -m tests.support.surface
"""

import ast
import inspect
from pathlib import Path
from typing import Literal, Unpack, get_args, get_origin

import click
from fastapi.routing import iter_route_contexts

import tierline
import tierline.errors
import tierline.events
import tierline.models
import tierline.stores
import tierline.testing
import tierline.tools
from tierline.capabilities.knowledge.indexer import IndexReport
from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.cli import cli
from tierline.core import context, events, messages
from tierline.core.knowledge import Passage
from tierline.core.store import SessionSummary
from tierline.foundation.models.chat import ModelChat, ModelCompletion

FILE = Path(__file__).parents[1] / "fixtures/surface.txt"

STORE_CONTRACTS = [
    "SignalMailboxContract",
    "StoreContract",
    "MemoryStoreContract",
    "TenantStoreContract",
    "UsageLedgerContract",
]  # They are not in `__all__`.
EXTENSION_MODULES = [tierline.errors, tierline.events, tierline.models, tierline.stores, tierline.tools]

# Users are handed these, and never name them.
RETURNED = [FileChange, ModelChat, ModelCompletion, Passage, IndexReport, SessionSummary]
RETURNED += [context.ConversationSnapshot, context.ToolCallRecord]
RETURNED += [messages.Attachment, messages.ToolMessage, messages.ToolSpec, messages.Usage, messages.UserMessage]

# What one package needs of another's class. No page tells a user of these, so they may change.
EVERYWHERE = {"as_strategy", "as_tool", "secrets"}
UNDOCUMENTED = {
    "Agent": {"spec"},
    "Budget": {"as_record", "exceeded_limit", "limit_message", "met", "refuses", "share", "shared_caps"}
    | {"tenant_caps", "within", "with_tenant_caps", "with_user_cap"},
    "Caller": {"acting_in", "has_role_in", "owns", "scoped_name", "reaches", "require", "sees"},
    "Context": {"hand_over"},
    "Handoff": {"successors"},
    "Hub": {
        "agents",
        "batches",
        "drain",
        "engine",
        "changed_budget",
        "notifier",
        "partial_outputs",
        "served_to",
        "reader",
        "runner",
        "served",
        "start",
    },
    "MCP": {"close"},
    "Model": {"chosen_by", "reply"},
    "ModelError": {"advice", "outage", "timed_out", "transient"},
    "Policy": {"containment", "decide", "idle", "lint", "listed"},
    "Question": {"expired"},
    "Reply": {"seal", "is_sealed", "provider_state", "continued_by", "final_text", "files"},
    "Rule": {"applies_to", "evaluate", "binds", "condition", "covers", "decision", "judge", "restricts"},
    "Scripted": {"reply"},
    "Skills": {"load", "of", "offered"},
    "Strategy": {"chart", "present"},
    "Workspace": {"names", "offered", "root"},
}


def surface():
    sections = {
        "tierline": _names(tierline),
        "tierline.testing": _names(tierline.testing),
        **{module.__name__: _exported(module) for module in EXTENSION_MODULES},
        "Store contracts": [getattr(tierline.testing, name).__name__ for name in STORE_CONTRACTS],
        "Returned": [line for kind in RETURNED for line in (f"class {kind.__name__}", *_documented(kind))],
        "Events": _events(),
        "Commands": _commands(cli, "tierline"),
        "HTTP routes": _routes(),
    }
    return "\n".join(f"# {title}\n\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


def _exported(module):
    """Events, and what another section has, are only named."""
    for name in module.__all__:
        found = getattr(module, name)
        is_elsewhere = name in tierline.__all__ or found in RETURNED or found in vars(events).values()
        yield name
        if inspect.isclass(found) and not is_elsewhere:
            yield from _documented(found)


def _names(module):
    for name in module.__all__:
        found = getattr(module, name)
        if not inspect.isclass(found):
            yield _function(name, found) if inspect.isfunction(found) else name
            continue
        bases = [base.__name__ for base in found.__mro__[1:] if base.__name__ in (*tierline.__all__, "Exception")]
        yield f"class {name}{_constructor(found)}" + (f" < {bases[0]}" if bases else "")
        yield from _documented(found)


def documented_members(kind):
    return sorted(_members(kind) - EVERYWHERE - UNDOCUMENTED.get(kind.__name__, set()))


def _documented(kind):
    for member in documented_members(kind):
        value = getattr(kind, member, None)
        yield f"    {_function(member, value) if inspect.isfunction(value) or inspect.ismethod(value) else member}"


def _events():
    for kind in events.Event.__subclasses__():
        if kind.__module__ == events.__name__:
            yield kind.type
            for name, annotation in inspect.get_annotations(kind).items():
                if name != "type":
                    yield f"    {name} {'|'.join(sorted(_choices(annotation)))}".rstrip()


def _choices(annotation):
    inner = get_args(annotation)
    return set(inner) if get_origin(annotation) is Literal else set().union(*map(_choices, inner))


def _members(kind):
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("tierline"):
            names |= {*vars(base), *inspect.get_annotations(base), *_assigned(base)}
    return {name for name in names if not name.startswith("_") or name in ("__enter__", "__aenter__")}


def _assigned(kind):
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _constructor(kind):
    inherited = issubclass(kind, Exception) and not inspect.isfunction(kind.__init__)
    return "" if inherited or kind is tierline.Context else _parameters(kind)


def _function(name, function):
    return f"{'async def' if inspect.iscoroutinefunction(function) else 'def'} {name}{_parameters(function)}"


def _parameters(function):
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...") + _keywords(function)


def _keywords(function):
    """The names that `**options` takes."""
    hints = [one.annotation for one in inspect.signature(function).parameters.values()]
    names = [name for hint in hints if get_origin(hint) is Unpack for name in get_args(hint)[0].__annotations__]
    return f" with {', '.join(sorted(names))}" if names else ""


def _commands(command, path):
    yield " ".join([path, *(_argument(one) for one in command.params if isinstance(one, click.Argument))])
    yield from sorted(f"    {_flag(one)}" for one in command.params if isinstance(one, click.Option))
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(inner, f"{path} {name}")


def _argument(argument):
    word = _value(argument, argument.name.upper()) + ("..." if argument.nargs == -1 else "")
    return word if argument.required else f"[{word}]"


def _flag(option):
    notes = {"(required)": option.required, "(repeatable)": option.multiple, f"(${option.envvar})": option.envvar}
    value = [] if option.is_flag else [_value(option, "VALUE")]
    return " ".join([", ".join(option.opts + option.secondary_opts), *value, *filter(notes.get, notes)])


def _value(parameter, usual):
    return "|".join(parameter.type.choices) if isinstance(parameter.type, click.Choice) else usual


def _routes():
    async def nobody(token):
        return None

    hub = tierline.Hub(tierline.Agent(tierline.testing.Scripted(), store=":memory:"))
    tierline.add_flowgram(hub)
    routes = iter_route_contexts(tierline.http_app(hub, nobody).routes)
    return [f"{method:6} {path}" for path, method in sorted({(one.path, m) for one in routes for m in one.methods})]


if __name__ == "__main__":
    FILE.write_text(surface(), encoding="utf-8")
