"""Every public name has a docstring that is useful on hover, and its example works."""

import ast
import builtins
import functools
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path
from types import FunctionType
from typing import Unpack, get_args, get_origin

import pytest

import tierline
from tests.support import docstring_examples, surface
from tierline import Admin, Agent, Context, Hub, Model, Session, testing
from tierline.testing import StrictProvider

MODULES = [tierline, testing, *surface.EXTENSION_MODULES]
CONTRACTS = {name: getattr(testing, name) for name in surface.STORE_CONTRACTS}
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC |= {kind.__name__: kind for kind in surface.RETURNED} | CONTRACTS
DEFINED = {name: found for name, found in PUBLIC.items() if inspect.isclass(found) or inspect.isfunction(found)}
CODE = FunctionType | property | functools.cached_property | staticmethod | classmethod
NEVER_CONSTRUCTED = {"Context", "ModelChat", "Session"}  # Users are handed these.
NOT_RUN = {
    "Embedder": "It needs a server of embeddings.",
    "replay": "It needs an exported session.",
    "serve_http": "It serves until it is stopped.",
    "serve_mcp": "It serves until it is stopped.",
}
TYPE_OF_NAME = {"admin": Admin, "agent": Agent, "ctx": Context, "hub": Hub, "model": Model, "session": Session}
MOST_CALLED = {
    "Context": "ask call complete confirm delegate map now random record run_agent run_child run_tool sleep",
    "Hub": "answer cancel events follow fork inbox messages result resume send sessions",
    "Model": "complete replace stream",
    "Plugin": "around_model around_run around_tool instructions on_event prepare_call prepare_input tools",
    "Session": "answer cancel events fork messages questions result resume run send stream",
}


def own_docstring(found):
    """Not one that is inherited, or that a dataclass or a named tuple makes of its signature."""
    text = (vars(found).get("__doc__") if inspect.isclass(found) else found.__doc__) or ""
    return "" if text.startswith(f"{getattr(found, '__name__', '')}(") else inspect.cleandoc(text)


def example_of(found):
    return textwrap.dedent(own_docstring(found).partition("\nExample:\n")[2])


def members(name):
    """The methods and properties of a public class, and its data attributes as None."""
    kind = PUBLIC[name]
    if name in CONTRACTS or not inspect.isclass(kind):
        return {}
    found = {}
    for member in surface.documented_members(kind):
        value = inspect.getattr_static(kind, member, None)
        if not member.startswith("_"):
            found[member] = value if isinstance(value, CODE) else None
    return found


def explained_names(found):
    """Those that the docstring, or that of a base class, lists in a section or has in backticks."""
    text = "\n".join(map(own_docstring, getattr(found, "__mro__", [found])))
    text = re.sub(r"^Example:\n(    .*\n|\n)*", "", text + "\n", flags=re.MULTILINE)
    listed = re.findall(r"^    ([\w, ]+): ", text, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(listed + re.findall(r"`[^`]+`", text))))


def parameters_of(found):
    """With the names that `**options` takes in its place."""
    names = set()
    for parameter in inspect.signature(found).parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            names |= set(get_args(parameter.annotation)[0].__annotations__)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            names.add(parameter.name)
    return names


def all_examples():
    examples = {name: example_of(found) for name, found in DEFINED.items()}
    for name, kind in DEFINED.items():
        bases = [base for base in getattr(kind, "__mro__", ()) if base is kind or base.__name__ not in DEFINED]
        for base in reversed(bases):
            for member, value in vars(base).items():
                if isinstance(value, CODE) and (code := example_of(value)):
                    examples[f"{name}.{member}"] = code
    return examples


EXAMPLES = all_examples()


def test_every_public_class_and_function_has_a_docstring_with_an_example():
    assert [name for name in DEFINED if not EXAMPLES[name]] == []


def test_the_methods_that_are_called_most_have_an_example():
    wanted = [f"{kind}.{method}" for kind, methods in MOST_CALLED.items() for method in methods.split()]

    assert [name for name in wanted if name not in EXAMPLES] == []


@pytest.mark.slow
def test_every_public_alias_and_constant_has_a_docstring():
    """An editor shows the string that follows the assignment."""
    undocumented = PUBLIC.keys() - DEFINED.keys()
    for name, module in list(sys.modules.items()):
        if name.startswith(("tierline.core.", "tierline.orchestration.views.")):
            for block in ast.walk(ast.parse(Path(module.__file__).read_bytes())):
                for pair in itertools.pairwise(block.body if isinstance(block, ast.Module | ast.If) else []):
                    match pair:
                        case ast.Assign([ast.Name(alias)]), ast.Expr(ast.Constant(str())):
                            undocumented.discard(alias)

    assert undocumented == set()


@pytest.mark.slow
def test_every_public_member_is_explained():
    unexplained = [
        f"{name}.{member}"
        for name, kind in DEFINED.items()
        for member, value in members(name).items()
        if not (value and own_docstring(value)) and member not in explained_names(kind)
    ]

    assert unexplained == []


def test_every_parameter_of_a_constructor_is_explained():
    unexplained = [
        f"{name}({parameter})"
        for name, kind in DEFINED.items()
        if inspect.isclass(kind) and name not in NEVER_CONSTRUCTED and has_constructor(kind)
        for parameter in parameters_of(kind) - explained_names(kind) - surface.UNDOCUMENTED.get(name, set())
    ]

    assert unexplained == []


def has_constructor(kind):
    if getattr(kind, "_is_protocol", False) or issubclass(kind, str):
        return False
    return inspect.isfunction(kind.__init__) or not issubclass(kind, Exception)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_names_only_what_there_is(name):
    """This also covers the lines that no run reaches."""
    tree = ast.parse(EXAMPLES[name])
    known = {*PUBLIC, *vars(builtins), *docstring_examples.CONSTANTS, *docstring_examples.MADE_AFRESH}
    for node in ast.walk(tree):
        match node:
            case ast.Name(bound, ast.Store()) | ast.arg(bound) | ast.ExceptHandler(name=bound):
                known.add(bound)
            case ast.FunctionDef(bound) | ast.AsyncFunctionDef(bound) | ast.ClassDef(bound):
                known.add(bound)
            case ast.Call(ast.Name(called)) if called in DEFINED and "def " + called not in EXAMPLES[name]:
                check_arguments(DEFINED[called], node)
            case ast.Call(ast.Attribute(ast.Name(owner), method)) if owner in TYPE_OF_NAME:
                check_arguments(functools.partial(getattr(TYPE_OF_NAME[owner], method), None), node)

    assert docstring_examples.names_in(EXAMPLES[name]) - known == set()


def check_arguments(function, call):
    if not inspect.isclass(function) or has_constructor(function):
        inspect.signature(function).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.fixture(scope="module")
def server():
    with StrictProvider(lambda messages: docstring_examples.ORDER, protocol="responses") as server:
        yield server


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - NOT_RUN.keys()))
@pytest.mark.slow
async def test_an_example_runs(name, server, tmp_path, monkeypatch):
    docstring_examples.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("TIERLINE_STORE", ":memory:")
    monkeypatch.setenv("TIERLINE_MODEL", "openai:gpt-5")
    monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    names = PUBLIC | {"__name__": "__main__"}

    await docstring_examples.run_example(EXAMPLES[name], names, PUBLIC[name.partition(".")[0]], server.model())
