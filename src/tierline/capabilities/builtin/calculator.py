"""The `calculate` tool: arithmetic that runs no code, takes bounded time, and refuses what it might misread.

A number is a fraction while it can be exact, which makes sums of money come out right, and a float after that.
"""

import ast
import decimal
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tierline.capabilities.function_tools import tool
from tierline.core.errors import ToolError

Number = Fraction | float

MAX_LENGTH = 2000  # Characters in an expression.
MAX_LEVELS = 50  # Operations inside one another. A chain such as 1 + 2 + 3 is one level.
MAX_DIGITS = 1000  # Of an exact number.
MAX_EXPONENT = 10**15
_EXACT_LIMIT = 10**MAX_DIGITS
_SIGNIFICANT_DIGITS = 15  # The significant digits that a float gets right.

# Replaced in the text, because Python's ^ binds more loosely than + does.
_OPERATOR_SPELLINGS = str.maketrans(
    {"^": "**", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-"}
)
_SYNTAX_ADVICE = "Use plain numbers (no units, and a point for decimals), + - * / // % ** and parentheses."
# Python would read most of these without complaint, as something that was not meant.
_AMBIGUOUS_PATTERNS = {
    r"(?<![\d.])\d{1,3},\d{3}(?!\d)": "Write 1234 with no comma, and put a space after a comma between arguments.",
    r"%\s*(?:[-+*/),]|of|$)": "% is the remainder. Write 15% as 0.15, and a negative divisor in parentheses.",
    r"[^A-Za-z0-9_ .,+\-*/%()\[\]]": _SYNTAX_ADVICE,
}


@tool(effect="read")
def calculate(expression: str) -> str:
    """Do arithmetic, such as round(19.99 * 3 / 7, 2)."""
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"The expression is longer than {MAX_LENGTH:,} characters. Calculate it in parts.")
    source = " ".join(expression.translate(_OPERATOR_SPELLINGS).split())
    for pattern, advice in _AMBIGUOUS_PATTERNS.items():
        if found := re.search(pattern, source):
            raise ToolError(f"Cannot read {found[0]!r}. {advice}")
    try:
        return _format_number(_evaluate(_parse(source), source, MAX_LEVELS))
    except ZeroDivisionError:
        raise ToolError("The expression divides by zero. Check the divisor.") from None
    except (OverflowError, decimal.Overflow):
        raise ToolError(
            f"A number is too large. The limits are {MAX_DIGITS:,} digits if it is exact, 1e308 if it is not, "
            f"and {MAX_EXPONENT:.0e} for an exponent. Use smaller numbers, or logarithms."
        ) from None
    except (ValueError, decimal.InvalidOperation):
        raise ToolError("The result is not defined, as with sqrt(-1) or log(0). Check the arguments.") from None


def _parse(source: str) -> ast.expr:
    try:
        return ast.parse(source, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):  # The last two are how the parser reports deep nesting.
        raise ToolError(
            f"Cannot read {source!r:.60}. {_SYNTAX_ADVICE} Nest at most {MAX_LEVELS} levels deep."
        ) from None


def _evaluate(node: ast.expr, source: str, levels: int) -> Number:
    if levels < 0:
        raise ToolError(f"The expression is nested more than {MAX_LEVELS} levels deep. Calculate it in parts.")

    def inner(child: ast.expr) -> Number:
        return _bound_number(_evaluate(child, source, levels - 1))

    match node:
        case ast.Constant(value=int(whole)) if not isinstance(whole, bool):
            return _bound_number(Fraction(whole))
        case ast.Constant(value=float()):
            return _parse_literal(source[node.col_offset : node.end_col_offset])
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -inner(operand) if isinstance(sign, ast.USub) else inner(operand)
        case ast.BinOp():
            # A long sum is a deep tree, though nobody would call it nested.
            chain = []
            while isinstance(node, ast.BinOp):
                chain.append(node)
                node = node.left
            value = inner(node)
            for operation in reversed(chain):
                value = _bound_number(_OPERATORS[type(operation.op)](value, inner(operation.right)))
            return value
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            if len(arguments) == 1 and isinstance(arguments[0], ast.List | ast.Tuple):
                arguments = arguments[0].elts
            return _call_function(name, [inner(argument) for argument in arguments])
    raise ToolError(
        f"Cannot calculate {source[node.col_offset : node.end_col_offset]!r:.60}. {_SYNTAX_ADVICE} "
        f"The known names are: {', '.join([*_CONSTANTS, *_FUNCTIONS])}."
    )


def _parse_literal(digits: str) -> Number:
    """The number as it was written. The parser's float has already lost the exact value of 0.1."""
    value = Decimal(digits)
    return _bound_number(Fraction(value) if abs(value.adjusted()) <= MAX_DIGITS else float(value))


def _call_function(name: str, arguments: list[Number]) -> Number:
    try:
        return _bound_number(_FUNCTIONS[name](*arguments))
    except TypeError:
        raise ToolError(f"{name} does not take {len(arguments)} arguments. Check the commas.") from None


def _bound_number(value: Number | int) -> Number:
    if not isinstance(value, float) and max(abs(value.numerator), value.denominator) < _EXACT_LIMIT:
        return Fraction(value)
    if not math.isfinite(value):
        raise OverflowError
    return float(value)


def _power(base: Number, exponent: Number) -> Number:
    if not -MAX_EXPONENT <= exponent <= MAX_EXPONENT:
        raise OverflowError
    if base == 0:
        return Fraction(0) ** exponent
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        digits = math.log10(max(abs(base.numerator), base.denominator)) * abs(exponent)
        if digits <= MAX_DIGITS:
            return base**exponent.numerator
    # A float would not do: the exponent multiplies the error in its last digit, as in daily compound interest.
    return float(decimal.Context(prec=50).power(_to_decimal(base, 50), _to_decimal(exponent, 50)))


def _round(value: Number, places: Number = Fraction(0)) -> Number:
    """Halves go away from zero, as on an invoice. Python's go to the even neighbour."""
    if places != int(places) or abs(int(places)) > MAX_DIGITS:
        raise ToolError(f"round takes a whole number of places, at most {MAX_DIGITS:,}, as in round(2.675, 2).")
    scale = Fraction(10) ** int(places)
    rounded = math.floor(abs(_without_float_noise(value)) * scale + Fraction(1, 2)) / scale
    return -rounded if value < 0 else rounded


def _without_float_noise(value: Number) -> Fraction:
    """A float without the noise in its last digits, which would make floor(log(1000, 10)) 2."""
    return Fraction(_format_number(value)) if isinstance(value, float) else value


def _to_decimal(value: Number, digits: int) -> Decimal:
    return decimal.Context(prec=digits).divide(*value.as_integer_ratio())


def _format_number(value: Number) -> str:
    if isinstance(value, float):
        return f"{value or 0:.{_SIGNIFICANT_DIGITS}g}"
    # The whole part is never rounded, however long it is.
    digits = _to_decimal(value, len(str(abs(int(value)))) + _SIGNIFICANT_DIGITS)
    return f"{digits:f}" if digits.adjusted() > -_SIGNIFICANT_DIGITS else f"{digits:e}"


_CONSTANTS = {"pi": math.pi, "e": math.e}
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Number]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "abs": abs,
    "round": _round,
    "floor": lambda value: math.floor(_without_float_noise(value)),
    "ceil": lambda value: math.ceil(_without_float_noise(value)),
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": lambda *values: sum(values),
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "ln": math.log,
    "log2": math.log2,
    "log10": math.log10,
    "sin": math.sin,
    "cos": math.cos,
    "tan": math.tan,
}
