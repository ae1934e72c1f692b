"""Tierline: a durable agent runtime. One loop, one gateway for every action, one journal.

These names are the public interface, with those of `tierline.testing` and of the modules for extensions:
`tierline.errors`, `.events`, `.models`, `.stores` and `.tools`. Other modules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tierline.capabilities.function_tools import tool, workflow
from tierline.core.context import Context, Strategy
from tierline.core.errors import ModelError, Retry, SessionBusyError, TierlineError, ToolError
from tierline.core.events import AnyEvent, Event, StreamEvent
from tierline.core.files import File
from tierline.core.history import HistoryMessage
from tierline.core.messages import Reply, Request, ToolCall
from tierline.core.plugin import Plugin
from tierline.core.results import Answer, Question, Result, UndoItem
from tierline.core.tools import Tool, WithFiles
from tierline.foundation.models.model import Model
from tierline.foundation.text.log_filter import install_log_filter
from tierline.governance.budget import Budget
from tierline.governance.policy.policy import Policy
from tierline.governance.policy.rule import Rule
from tierline.orchestration.agent import Agent
from tierline.orchestration.drive import drive
from tierline.orchestration.session import Session

if TYPE_CHECKING:
    from tierline.capabilities.a2a import RemoteAgent
    from tierline.capabilities.builtin.ask_user import AskUser
    from tierline.capabilities.builtin.handoff import Handoff
    from tierline.capabilities.builtin.todos import Todos
    from tierline.capabilities.code import Code
    from tierline.capabilities.guardrails import Guardrails
    from tierline.capabilities.knowledge import Knowledge
    from tierline.capabilities.mcp import MCP
    from tierline.capabilities.memory import Memory
    from tierline.capabilities.openapi import OpenAPI
    from tierline.capabilities.skills import Skills
    from tierline.capabilities.web import Web
    from tierline.capabilities.workspace import Workspace
    from tierline.channels.flowgram import add_flowgram
    from tierline.channels.http import http_app, serve_http
    from tierline.channels.hub import Caller, Hub, QuestionNotification, SessionInfo, SignalReceipt
    from tierline.channels.mcp_server import serve_mcp
    from tierline.foundation.search.embeddings import Embedder
    from tierline.orchestration.admin.admin import Admin
    from tierline.orchestration.strategies.plan import Plan
    from tierline.orchestration.strategies.research import Research
    from tierline.orchestration.workflows.flowgram import FlowGram
    from tierline.orchestration.workflows.graph import Graph

__all__ = [
    "MCP",
    "Admin",
    "Agent",
    "Answer",
    "AnyEvent",
    "AskUser",
    "Budget",
    "Caller",
    "Code",
    "Context",
    "Embedder",
    "Event",
    "File",
    "FlowGram",
    "Graph",
    "Guardrails",
    "Handoff",
    "HistoryMessage",
    "Hub",
    "Knowledge",
    "Memory",
    "Model",
    "ModelError",
    "OpenAPI",
    "Plan",
    "Plugin",
    "Policy",
    "Question",
    "QuestionNotification",
    "RemoteAgent",
    "Reply",
    "Request",
    "Research",
    "Result",
    "Retry",
    "Rule",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "SignalReceipt",
    "Skills",
    "Strategy",
    "StreamEvent",
    "TierlineError",
    "Todos",
    "Tool",
    "ToolCall",
    "ToolError",
    "UndoItem",
    "Web",
    "WithFiles",
    "Workspace",
    "add_flowgram",
    "drive",
    "http_app",
    "serve_http",
    "serve_mcp",
    "tool",
    "workflow",
]

install_log_filter()

# Few programs need all of these, so each is loaded at its first use.
_LATER = {
    "Admin": "orchestration.admin.admin",
    "AskUser": "capabilities.builtin.ask_user",
    "Caller": "channels.hub",
    "Code": "capabilities.code",
    "Embedder": "foundation.search.embeddings",
    "FlowGram": "orchestration.workflows.flowgram",
    "Graph": "orchestration.workflows.graph",
    "Guardrails": "capabilities.guardrails",
    "Handoff": "capabilities.builtin.handoff",
    "Hub": "channels.hub",
    "Knowledge": "capabilities.knowledge",
    "MCP": "capabilities.mcp",
    "Memory": "capabilities.memory",
    "OpenAPI": "capabilities.openapi",
    "Plan": "orchestration.strategies.plan",
    "QuestionNotification": "channels.hub",
    "RemoteAgent": "capabilities.a2a",
    "Research": "orchestration.strategies.research",
    "SessionInfo": "channels.hub",
    "SignalReceipt": "channels.hub",
    "Skills": "capabilities.skills",
    "Todos": "capabilities.builtin.todos",
    "Web": "capabilities.web",
    "Workspace": "capabilities.workspace",
    "add_flowgram": "channels.flowgram",
    "http_app": "channels.http",
    "serve_http": "channels.http",
    "serve_mcp": "channels.mcp_server",
}


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'tierline' has no attribute {name!r}")
        return getattr(import_module(f"tierline.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return __all__
