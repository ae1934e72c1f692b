"""What the objects of other libraries hold: data frames, arrays, database rows and the like.

A type is known by the names of its package and class, so no library is imported. An object gives its whole content or
is refused. Its attributes are never read as data, since a database row may hold a password's hash.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tierline.core.errors import UsageError

_QUERY_CHUNK_ROWS = 2000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
_USE_PLAIN_DATA = "Use a dict, a dataclass or a pydantic model with the fields that are needed"
_CHOOSE_COLUMNS = "Choose the columns that may be shown, and put them in a dict or select only those"
_REMEDIES = {
    "django.Model": 'Choose the fields that may be shown, as with .values("id", "name")',
    "django.BaseManager": 'Make a query of it, as with .values("id", "name")',
    "sqlalchemy.ClauseElement": "Execute it, and use its rows",
    "polars.LazyFrame": "Call its collect()",
}


class CursorRow(tuple[Any, ...]):
    """A cursor's tuple, with the names of its columns as a named tuple has them."""

    _fields: list[str]


def _class_names(kind: type) -> tuple[str, ...]:
    """The class and its bases, each as "package.Class"."""
    return tuple(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


class_names: Callable[[type], tuple[str, ...]] = functools.lru_cache(maxsize=512)(_class_names)


def content_reader(kind: type) -> Callable[[Any], Any] | None:
    """What turns a library's object into plainer values. Rows come one at a time, so that a limit can stop them."""
    return next((_READERS[name] for name in class_names(kind) if name in _READERS), None)


def is_plain_iterable(value: object) -> bool:
    """Whether its items are all that it holds. A lazy string or an IP network is iterable too, but is one value."""
    kind = type(value)
    if not isinstance(value, Iterable) or _remedy(kind):
        return False
    is_value = _has_own_text(kind) and kind.__hash__ not in (None, object.__hash__)
    return isinstance(value, Iterator) or not is_value


def iterate(value: Any) -> Iterator[Any]:
    """The items of a plain iterable."""
    if "django.QuerySet" in class_names(type(value)) and value._result_cache is None:
        yield from value.iterator(chunk_size=_QUERY_CHUNK_ROWS)
    elif hasattr(value, "fetchone") and getattr(value, "description", None):
        names = unique_names(column[0] for column in value.description)
        yield from (_named_row(row, names) if type(row) is tuple else row for row in value)
    elif isinstance(value, Iterator) or hasattr(value, "__contains__"):
        yield from value
    else:
        for item in value:
            if isinstance(item, bytes | type(value)):  # The chunks of a response, or the children of an XML element.
                raise unsupported_type_error(value)
            yield item


def text_of_value(value: object) -> str:
    """The text of an object such as a URL or an id, whose class defines `__str__`. Any other is refused."""
    kind = type(value)
    is_table = hasattr(kind, "shape") or hasattr(kind, "columns")
    if is_table or _remedy(kind) or not _has_own_text(kind):
        raise unsupported_type_error(value)
    text = str(value)
    name = re.escape(kind.__name__)
    if _ADDRESS.search(text) or re.match(rf"<([\w.]+\.)?{name}[ :]|{name}\(", text):
        raise unsupported_type_error(value)
    return text


def unsupported_type_error(value: object) -> UsageError:
    remedy = _remedy(type(value)) or _USE_PLAIN_DATA
    return UsageError(f"it holds an object of the type {type_name(value)}, which has no JSON form. {remedy}")


def type_name(value: object) -> str:
    return class_names(type(value))[0].removeprefix("builtins.").removeprefix("__main__.")


def unique_names(names: Iterable[Any]) -> list[Any]:
    """Column names, of which a repeated one is numbered: id, id.1, id.2."""
    given = list(names)
    taken = set(given)
    repeats: dict[Any, int] = {}
    unique = []
    for name in given:
        numbered = name
        while name in repeats and numbered in taken:
            repeats[name] += 1
            numbered = f"{name}.{repeats[name]}"
        repeats.setdefault(name, 0)
        taken.add(numbered)
        unique.append(numbered)
    return unique


def _has_own_text(kind: Any) -> bool:
    return kind.__str__ not in (object.__str__, type.__str__)


def _remedy(kind: type) -> str | None:
    known = next((_REMEDIES[name] for name in class_names(kind) if name in _REMEDIES), None)
    is_orm_row = hasattr(kind, "_sa_class_manager") or (hasattr(kind, "_meta") and hasattr(kind, "save"))
    return known or (_CHOOSE_COLUMNS if is_orm_row else None)


def _named_row(values: tuple[Any, ...], names: list[str]) -> CursorRow:
    row = CursorRow(values)
    row._fields = names
    return row


def _record(names: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    return dict(zip(unique_names(names), values, strict=True))


def _records(names: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Iterator[dict[Any, Any]]:
    keys = unique_names(names)
    return (dict(zip(keys, row, strict=True)) for row in rows)


def _numpy_array(array: Any) -> Any:
    if not array.ndim:
        return array[()] if array.dtype.kind in "Mm" or array.dtype.names else array.tolist()
    if array.ndim == 1 and (array.dtype.kind in "biu" or array.dtype == float):
        return (number for start in range(0, len(array), 4096) for number in array[start : start + 4096].tolist())
    return iter(getattr(array, "A", array))  # The rows of a matrix are matrices again.


def _numpy_scalar(scalar: Any) -> Any:
    if scalar.dtype.names:
        return {name: scalar[name] for name in scalar.dtype.names}
    match scalar.dtype.kind:
        case "M" | "m":  # `item` would give nanoseconds as a bare number.
            return None if str(scalar) == "NaT" else str(scalar)
        case "f":  # `item` would give a float32's 0.1 as 0.10000000149.
            return float(str(scalar))
        case "c":
            return complex(scalar)
    return scalar.item()


def _only_counts_rows(index: Any) -> bool:
    if index.names != [None] or (len(index) and index.dtype.kind not in "iu"):
        return False
    return not index.hasnans and all(label == position for position, label in enumerate(index))


def _pandas_frame(frame: Any) -> Iterator[dict[Any, Any]]:
    index = frame.index
    rows = frame.itertuples(index=True, name=None)
    if _only_counts_rows(index):
        return _records(frame.columns, (row[1:] for row in rows))
    levels = ["index" if name is None else name for name in index.names]
    keys = unique_names([*frame.columns, *levels])  # A column keeps its name if a level has it too.
    width = len(frame.columns)
    if "pandas.MultiIndex" in class_names(type(index)):
        rows = ((*row[0], *row[1:]) for row in rows)
    return _records([*keys[width:], *keys[:width]], rows)


def _pandas_series(series: Any) -> Any:
    is_range = type(series.index).__name__ == "RangeIndex"  # Labels, as of value_counts(), may be 0 and 1 by chance.
    if is_range and _only_counts_rows(series.index):
        return iter(series)
    if series.index.nlevels == 1 and series.index.is_unique:
        return LazyPairs(series.items())
    return series.to_frame("value" if series.name is None else series.name)


class LazyPairs:
    """The keys and values of a JSON object, which are read one pair at a time."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.pairs = pairs


_READERS: dict[str, Callable[[Any], Any]] = {
    "numpy.ndarray": _numpy_array,
    "numpy.dtype": str,
    "numpy.generic": _numpy_scalar,
    "pandas.DataFrame": _pandas_frame,
    "pandas.Series": _pandas_series,
    "pandas.NAType": lambda _: None,
    "pandas.NaTType": lambda _: None,
    "pandas.Timestamp": lambda moment: moment.isoformat() if moment.nanosecond else moment.to_pydatetime(),
    "pandas.Timedelta": lambda length: length.isoformat() if length.nanoseconds else length.to_pytimedelta(),
    "polars.DataFrame": lambda frame: _records(frame.columns, frame.iter_rows()),
    "pyarrow._Tabular": lambda table: _records(table.column_names, zip(*table.columns, strict=True)),
    "pyarrow.Scalar": lambda scalar: scalar.as_py(),
    "sqlalchemy.Row": lambda row: _record(row._fields, row),
    "sqlalchemy.RowMapping": lambda row: _record(row.keys(), row.values()),
    "sqlite3.Row": lambda row: _record(row.keys(), row),
}
