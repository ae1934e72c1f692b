"""What a tool returns reaches the model whole, or the model and the log are told why not."""

import collections
import dataclasses
import enum
import fractions
import ipaddress
import itertools
import json
import sqlite3
import threading
import tracemalloc
import types
from pathlib import PurePosixPath
from typing import Any

import attrs
import msgspec
import pytest
import yarl
from pydantic import BaseModel

from tierline import Agent, Context, Plugin, workflow
from tierline.core.errors import UsageError
from tierline.core.json_values import to_json_value
from tierline.testing import Scripted, call

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = "red"


@attrs.define
class Shelf:
    at: Any
    _key: str = "private"


@dataclasses.dataclass(frozen=True)
class Page:
    rows: Any


class Envelope(BaseModel):
    body: Any


class Tagged(msgspec.Struct, tag=True, rename="camel", omit_defaults=True, frozen=True):
    first_item: Any
    colour: Colour = Colour.RED


class Account:
    def __init__(self):
        self.password_hash = "pbkdf2"


class Printed:
    def __str__(self):
        return "<Printed: 3 of 70 rows>"


class Basket:
    def __iter__(self):
        return iter(["hinge"])

    def __str__(self):
        return "A basket of 1"


async def told(function, **options):
    model = Scripted(call(function.__name__), lambda history: history[-1].text)
    return (await Agent(model, tools=[function], store=":memory:", **options).run("Go")).output


async def given(value):
    return await told(lambda_named(lambda: value))


def lambda_named(function):
    function.__name__ = "give"
    return function


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Point(1, 2), {"x": 1, "y": 2}),
        ([range(2), collections.deque([1]), {"a": 1}.keys(), {"a": 1}.items()], [[0, 1], [1], ["a"], [["a", 1]]]),
        ({None: 1, ("a", 1): 2, True: 3, Colour.RED: 4}, {"null": 1, '["a",1]': 2, "true": 3, "red": 4}),
        (types.MappingProxyType({"a": Basket()}), {"a": ["hinge"]}),
        (Shelf(Point(1, 2)), {"at": {"x": 1, "y": 2}}),
        (Envelope(body=range(2)), {"body": [0, 1]}),
        (Tagged({None: range(1)}), {"type": "Tagged", "firstItem": {"null": [0]}}),
        ([b"\xff", PurePosixPath("a/b"), KeyError("sku")], ["/w==", "a/b", "KeyError: 'sku'"]),
        ([yarl.URL("https://example.com/a"), fractions.Fraction(1, 3)], ["https://example.com/a", "1/3"]),
        ([ipaddress.ip_network("10.0.0.0/8"), collections.UserString("text")], ["10.0.0.0/8", "text"]),
    ],
)
async def test_a_result_arrives_whole(value, expected):
    assert json.loads(await given(value)) == expected


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Account(), "Account, which has no JSON form. Use a dict"),
        ({"rows": [Envelope(body=Account())]}, "Account, which has no JSON form"),
        (map(lambda _: Account(), "a"), "Account, which has no JSON form"),  # noqa: C417
        (Printed(), "Printed, which has no JSON form"),
        (len, "builtin_function_or_method, which has no JSON form"),
        ({1: "a", "1": "b"}, "two of its keys are both '1'"),
        ((1 // n for n in [0]), "reading its generator raised ZeroDivisionError"),
    ],
)
async def test_the_model_and_the_log_hear_why_a_result_is_lost(value, reason, caplog):
    text = await given(value)
    assert text.startswith("Error: give did run, but its result is lost")
    assert (reason in text, "Ask for less" in text, "pbkdf2" in text) == (True, False, False)
    assert [(log.name, log.levelname, f"Error: {log.message}") for log in caplog.records] == [
        ("tierline.warnings", "WARNING", text)
    ]


async def test_an_endless_result_is_stopped_at_the_limit():
    async def stream():
        while True:
            yield "x" * 100_000

    for endless in ({"rows": itertools.repeat(Envelope(body="x" * 100_000))}, stream(), range(10**12)):
        assert (await given(endless)).endswith("and the limit is 10,000,000. Ask for less.")


async def test_a_workflow_reads_a_named_tuple_by_position():
    def locate():
        return Point(1, 2)

    @workflow
    async def measure(ctx: Context):
        x, y = await ctx.call("locate", locate)
        return x + y + (await ctx.record("origin", lambda: Point(4, 0)))[0]

    assert await told(measure) == "7"


async def test_lazy_parts_are_read_on_the_thread_of_the_tool_and_plugins_get_the_objects():
    seen = []

    class Watch(Plugin):
        async def around_tool(self, ctx, call, proceed):
            seen.append(await proceed(call))
            return seen[0]

    def give():
        own = threading.get_ident()
        return {"page": Page(Envelope(body=threading.get_ident() == own) for _ in "a")}

    assert json.loads(await told(give, plugins=[Watch()])) == {"page": {"rows": [{"body": True}]}}
    assert seen == [{"page": Page([Envelope(body=True)])}]


async def test_async_iterators_are_read_at_any_depth():
    async def count(depth):
        yield {"inner": count(depth - 1)} if depth else 0

    async def give():
        return [count(1)]

    assert json.loads(await told(give)) == [[{"inner": [0]}]]


@pytest.mark.parametrize("row_factory", [None, sqlite3.Row])
async def test_the_rows_of_a_cursor_have_their_column_names(row_factory):
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.row_factory = row_factory
    assert json.loads(await given({"rows": db.execute("select 1 id, 2 id")})) == {"rows": [{"id": 1, "id.1": 2}]}
    db.close()


@pytest.mark.slow
def test_numpy_values_keep_their_types():
    import numpy as np

    values = [
        (np.int64(5), 5),
        (np.bool_(False), False),
        (np.array([0.1, np.nan], dtype="float32"), [0.1, None]),
        (np.arange(5000).reshape(1, -1), [list(range(5000))]),
        (np.array(["2026-03-01", "NaT"], dtype="datetime64[ns]"), ["2026-03-01T00:00:00.000000000", None]),
        (np.array([("a", 1)], dtype=[("sku", "U3"), ("units", "i4")]), [{"sku": "a", "units": 1}]),
        (np.ma.array(["a", "b"], mask=[False, True]), ["a", None]),
        ({np.int64(1): np.array(2)}, {"1": 2}),
    ]
    assert json.dumps([to_json_value(value) for value, _ in values]) == json.dumps([shown for _, shown in values])


@pytest.mark.slow
def test_a_huge_array_is_refused_before_it_is_copied():
    import numpy as np

    tracemalloc.start()
    with pytest.raises(UsageError, match="the limit is 10,000,000"):
        to_json_value(np.broadcast_to(np.array("x" * 10_000), 10**6))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50_000_000


@pytest.mark.slow
def test_pandas_values_keep_their_labels_and_gaps():
    import pandas as pd

    sales = pd.DataFrame({"shop": ["a", "b"], "year": [1, 1], "units": pd.array([3, None], dtype="Int64")})
    values = [
        (sales[["units"]], [{"units": 3}, {"units": None}]),
        (sales[["shop"]][1:], [{"index": 1, "shop": "b"}]),
        (sales[:1].set_index(["shop", "year"]), [{"shop": "a", "year": 1, "units": 3}]),
        (sales[:1].groupby("shop").agg({"units": ["sum"]}), [{"shop": "a", '["units","sum"]': 3}]),
        (pd.DataFrame([[1, 2, 3]], columns=["id", "id", "id.1"]), [{"id": 1, "id.2": 2, "id.1": 3}]),
        (sales.year, [1, 1]),
        (sales.set_index("shop").units, {"a": 3, "b": None}),
        (sales.set_index("year").shop, [{"year": 1, "shop": "a"}, {"year": 1, "shop": "b"}]),
        (pd.Series([0, 0, 1]).value_counts(), {"0": 2, "1": 1}),
        (pd.Series(pd.to_datetime(["2026-03-01T10:00Z", None])), ["2026-03-01T10:00:00Z", None]),
        ([sales.columns, pd.Period("2026-03"), pd.Timedelta(days=1)], [["shop", "year", "units"], "2026-03", "P1D"]),
        (sales[:0], []),
    ]
    assert [to_json_value(value) for value, _ in values] == [shown for _, shown in values]


@pytest.mark.slow
async def test_sqlalchemy_rows_arrive_and_mapped_objects_are_refused():
    import sqlalchemy as sa
    from sqlalchemy import orm

    class Base(orm.DeclarativeBase): ...

    class User(Base):
        __tablename__ = "users"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

        def __str__(self):
            return "a user"

    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False})
    Base.metadata.create_all(engine)
    with orm.Session(engine) as db:
        db.add(User(id=7))
        ids = sa.select(User.id)
        rows = [db.execute(ids), db.execute(ids).all(), db.execute(ids).mappings(), db.query(User.id)]
        assert json.loads(await given(rows)) == [[{"id": 7}]] * 4
        assert "User, which has no JSON form. Choose the columns" in await given(db.scalars(sa.select(User)))
        assert "Select, which has no JSON form. Execute it" in await given(ids)
    engine.dispose()
