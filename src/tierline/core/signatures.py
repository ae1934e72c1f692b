"""The name, docstring, parameters and types of a callable: a function, method, partial, wrapper or object.

It does not import pydantic, so a decorator can use it while a module loads.
"""

import builtins
import functools
import inspect
import re
import sys
import traceback
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

from tierline.core.context import Context
from tierline.core.errors import UsageError

_LOCAL_TYPES = "_tierline_local_types"
_CONTEXT_TEXT = re.compile(r"(?:(?:\w+\.)?Optional\[|None\|)?(?:tierline\.)?Context(?:\[(.+?)\])?\]?(?:\|None)?")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def callable_name(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__))


def docstrings(function: Any) -> list[str]:
    """All that describe it, from the outermost wrapper to the function inside, and then its object's class."""
    found = []
    layers = list(_layers(function))
    for layer in layers:
        is_definition = inspect.isroutine(layer) or inspect.isclass(layer)
        found.append(layer.__doc__ if is_definition else getattr(layer, "__dict__", {}).get("__doc__"))
    if len(layers) > 1 and not isinstance(layers[-2], functools.partial) and not hasattr(layers[-2], "__wrapped__"):
        kind = type(layers[-2])
        if not (kind.__doc__ or "").startswith(f"{kind.__name__}("):  # A dataclass writes its signature there.
            found.append(kind.__doc__)
    return [text for text in found if isinstance(text, str) and text.strip()]


def typed_parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    """The parameters that are still to be filled, with their annotations resolved."""
    try:
        signature = _signature(function)
    except ValueError:
        raise UsageError(f"{name} has no signature to show a model. Wrap it in a function of your own.") from None
    # What a partial has fixed is the programmer's choice, and the model must not override it.
    fixed = {key for layer in _layers(function) if isinstance(layer, functools.partial) for key in layer.keywords}
    namespace = type_namespace(function)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind in _VARIADIC:
            raise UsageError(f"The tool {name} takes {parameter}. A model needs to know each parameter by name.")
        if parameter.name not in fixed:
            parameters.append(parameter.replace(annotation=_parameter_type(parameter, namespace, name)))
    return parameters


def return_type(function: Callable[..., Any], *, include_extras: bool) -> Any:
    """The return annotation, or `inspect.Signature.empty` if there is none or it cannot be resolved."""
    try:
        annotation = _signature(function).return_annotation
        if annotation is inspect.Signature.empty or inspect.isclass(_definition(function)):
            return inspect.Signature.empty
        return _resolve(annotation, type_namespace(function), include_extras=include_extras)
    except (NameError, AttributeError, SyntaxError, TypeError, ValueError):
        return inspect.Signature.empty


def context_annotation(annotation: Any) -> Any:
    """The `Context` or `Context[Deps]` that a parameter asks for, also if it is optional. Otherwise None."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return context_annotation(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
        return context_annotation(members[0]) if len(members) == 1 else None
    return annotation if (origin or annotation) is Context else None


def reads_deps(function: Callable[..., Any], name: str) -> bool:
    """Whether it takes a `Context[Deps]`, or takes a plain `Context` and names `deps` in its code or a helper's."""
    for parameter in typed_parameters(function, name):
        if (context := context_annotation(parameter.annotation)) is None:
            continue
        (deps,) = typing.get_args(context) or (Any,)
        if deps is not Any:
            return deps is not type(None)
        return _reaches_deps(function)
    return False


def type_namespace(function: Any) -> dict[str, Any]:
    """The names that its annotations may use: those of its module, of its class and of the function around it."""
    remember_local_types(function)
    definition = _definition(function)
    module = sys.modules.get(getattr(definition, "__module__", ""))
    namespace = dict(getattr(definition, "__globals__", None) or getattr(module, "__dict__", {}))
    for layer in _layers(function):
        owner = type(getattr(layer, "__self__", layer))
        nested = {name: item for base in owner.__mro__ for name, item in vars(base).items() if inspect.isclass(item)}
        namespace = nested | namespace
    return namespace | dict(getattr(definition, _LOCAL_TYPES, {}))


def remember_local_types(function: Any) -> None:
    """Keep the types of the functions that it is defined in, while those still run.

    Under `from __future__ import annotations` an annotation is only text, and nothing else holds on to them.
    """
    definition = _definition(function)
    definition = getattr(definition, "__func__", definition)
    if not inspect.isfunction(definition) or "<locals>" not in definition.__qualname__:
        return
    signature = inspect.signature(definition)
    annotations = repr([signature.return_annotation, *(each.annotation for each in signature.parameters.values())])
    if "'" not in re.sub(r"<class '.*?'>", "", annotations):  # None of them is or holds text.
        return
    wanted = set(re.findall(r"\w+", annotations)) - definition.__globals__.keys() - vars(builtins).keys()
    found = {key: item for key, item in _enclosing_locals(definition) if key in wanted or inspect.isclass(item)}
    setattr(definition, _LOCAL_TYPES, found | getattr(definition, _LOCAL_TYPES, {}))


def _enclosing_locals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables of the functions around it that still run, the outermost first, and then those of its closure."""
    frames = [
        frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_globals is function.__globals__
    ]
    for frame in reversed(frames):
        if function.__code__.co_qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            yield from frame.f_locals.items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def _layers(function: Any) -> Iterator[Any]:
    """The callable, and each that it stands for, down to the one that has the annotations."""
    while True:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__") and not inspect.isclass(function):
            function = function.__wrapped__
        elif inspect.isroutine(function) or inspect.isclass(function):
            return
        else:
            function = type(function).__call__


def _definition(function: Any) -> Any:
    return list(_layers(function))[-1]


def _signature(function: Any) -> inspect.Signature:
    """As `inspect.signature`, which follows `__wrapped__` past the arguments that a partial or a wrapper supplies."""
    if hasattr(function, "__signature__") or inspect.ismethod(function) or inspect.isclass(function):
        return inspect.signature(function)
    if isinstance(function, functools.partial):

        def inner() -> None: ...

        vars(inner)["__signature__"] = _signature(function.func)
        return inspect.signature(functools.partial(inner, *function.args, **function.keywords))
    if not hasattr(function, "__wrapped__"):
        return inspect.signature(function)
    wrapped = _signature(function.__wrapped__)
    if not inspect.isfunction(function):
        return wrapped
    own = inspect.signature(function, follow_wrapped=False)
    passes_all_on = any(parameter.kind in _VARIADIC for parameter in own.parameters.values())
    return own if not passes_all_on and own.parameters.keys() < wrapped.parameters.keys() else wrapped


def _parameter_type(parameter: inspect.Parameter, namespace: dict[str, Any], name: str) -> Any:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return Any
    if context_annotation(annotation) is not None:
        return annotation
    try:
        return _resolve(annotation, namespace, include_extras=True)
    except (NameError, AttributeError) as error:
        # The type of the deps is only for type checkers, so it need not exist at run time.
        context = _CONTEXT_TEXT.fullmatch(re.sub(r"[\s'\"]", "", str(annotation)))
        if context and namespace.get("Context", Context) is Context:
            deps = {None: Any, "Any": Any, "None": None}.get(context[1], object)
            return types.GenericAlias(Context, type(None) if deps is None else deps)
        raise UsageError(
            f"The type of {name}'s parameter {parameter.name} cannot be found ({error}). "
            "Define or import it at the top of the module, and not under `if TYPE_CHECKING`."
        ) from None


def _resolve(annotation: Any, namespace: dict[str, Any], *, include_extras: bool) -> Any:
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    return typing.get_type_hints(holder, {"Context": Context}, namespace, include_extras=include_extras)["value"]


def _reaches_deps(function: Any) -> bool:
    """Follows the functions that it names: those of its module or of a module there, its closure and its class."""
    layers = list(_layers(function))
    owners = [type(getattr(layer, "__self__", layer)) for layer in layers]
    found = [getattr(layer, "__func__", layer) for layer in layers if hasattr(layer, "__code__")]
    for current in found:
        names = _names_in(current.__code__)
        if "deps" in names:
            return True
        named = [current.__globals__.get(name) for name in names]
        for cell in current.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                named.append(cell.cell_contents)
        holders = [*owners, *(item for item in named if inspect.ismodule(item))]
        named += [inspect.getattr_static(holder, name, None) for holder in holders for name in names]
        helpers = (item for item in named if inspect.isfunction(item) and _takes_context(item))
        found += [helper for helper in helpers if helper not in found]
    return False


def _takes_context(function: types.FunctionType) -> bool:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return any(
        "ctx" in name or "context" in f"{name} {function.__annotations__.get(name)}".lower() for name in parameters
    )


def _names_in(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, nested))
