"""Every error that can reach a user's code can be caught by a specific name from `tierline.errors`."""

import ast
import socket
from pathlib import Path

import pytest

import tierline
from tierline import Agent, Caller, FlowGram, Hub, Knowledge, Model, OpenAPI, errors
from tierline.testing import Scripted, evaluate, replay

# Each of these is caught inside the package, and becomes what is said here.
INTERNAL = {
    "TransientToolError": "the gateway catches it, and tries the call again",
    "ApprovalRequiredError": "the gateway catches it, and asks a person",
    "CancelledByUserError": "a cancelled turn of an editor",
    "QuestionPutOffError": "a question that an editor's user leaves for later",
    "ChatRefusedError": "a line in the bot's log",
    "CheckpointError": "a warning, or the message of an undo",
    "FileWriteError": "a ToolError",
    "MemoryQuotaError": "an HTTP response",
    "NotHereError": "a failed Temporal activity",
    "NotificationError": "a warning, and another attempt",
    "ProviderFailure": "a ModelError",
    "RequestRefusedError": "an HTTP response",
    "TemporalUnavailableError": "a warning of a hub, or the message of a command",
    "TokenRefusedError": "an HTTP response",
    "UnreadableDocumentError": "an entry in IndexReport.problems",
    "UntranslatableRuleError": "a warning",
    "UnusableFileError": "a UsageError, or a warning",
    "UnusableOperationError": "a warning",
}


def exception_classes():
    """The names of the bases of each, read from the source so that no extra has to be loaded."""
    bases = {
        node.name: {ast.unparse(base).rpartition(".")[2] for base in node.bases}
        for file in Path(tierline.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef)
    }

    def ancestors(name):
        return {name}.union(*map(ancestors, bases.get(name, set()) - {name}))

    lines = {name: ancestors(name) for name in bases}
    return {name: line for name, line in lines.items() if any(one.endswith(("Error", "Exception")) for one in line)}


@pytest.mark.slow
def test_every_exception_class_is_public_or_has_a_specific_public_base_or_stays_inside():
    specific = set(errors.__all__) - {"TierlineError"}
    others = {name for name, line in exception_classes().items() if not line & specific and not name.startswith("_")}

    assert others == {"TierlineError", *INTERNAL}


def test_every_public_error_is_a_tierline_error_and_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")

    assert [name for name in errors.__all__ if not issubclass(getattr(errors, name), errors.TierlineError)] == []
    assert [name for name in errors.__all__ if f"| `{name}` |" not in manual] == ["TierlineError"]


class NoSchema:
    pass


def agent(**options):
    return Agent(Scripted("Done."), **{"store": ":memory:"} | options)


@pytest.fixture
def refusing_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


MISTAKES = {
    "a store that is no database": (errors.StoreError, lambda _: agent(store="junk").run("Go")),
    "a folder as a store": (errors.StoreError, lambda _: agent(store=".").run("Go")),
    "an index that is no database": (
        errors.StoreError,
        lambda _: Knowledge(".", embedder=None, store="junk").search("returns"),
    ),
    "a provider that is down": (
        errors.ModelError,
        lambda at: Model("openai-chat:any", base_url=f"http://{at}", api_key="none", retries=0).complete("Go"),
    ),
    "an output with no schema": (errors.UsageError, lambda _: agent(output=NoSchema)),
    "a history with no text": (errors.UsageError, lambda _: agent().run("Go", history=[{"role": "user"}])),
    "a broken FlowGram document": (errors.FlowGramDocumentError, lambda _: FlowGram("junk")),
    "a broken OpenAPI document": (errors.UsageError, lambda _: OpenAPI("junk")),
    "a broken file of cases": (errors.UsageError, lambda _: evaluate(agent(), "junk")),
    "a broken export": (errors.UsageError, lambda _: replay("junk", agent())),
    "an unknown session": (errors.NotFoundError, lambda _: Hub(agent()).result(Caller("clerk"), "none")),
    "a question in place of its id": (errors.UsageError, lambda _: agent().session().answer({"id": "q1"}, True)),
    "a misspelt end of a stream": (
        errors.UsageError,
        lambda _: anext(Hub(agent()).follow(Caller("clerk"), "s", until="done")),
    ),
    "a missing role": (errors.ForbiddenError, lambda _: Hub(agent()).send(Caller("clerk", roles=[]), "new", "Go")),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.slow
async def test_an_ordinary_mistake_raises_a_public_error(mistake, refusing_address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_text("junk: [ {" * 20)
    expected, make_mistake = MISTAKES[mistake]

    with pytest.raises(expected):
        await make_mistake(refusing_address)
