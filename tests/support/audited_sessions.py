"""Stores with real runs in them, and the command line in this process."""

import io
import json
import sqlite3
import sys
from contextlib import closing, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from tests.support.shop import Shop
from tierline import Agent, Policy
from tierline.channels.cli import main
from tierline.testing import Scripted, call

KEY = "a key that is kept somewhere else"


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


def command(*words):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    argv = patch.object(sys, "argv", ["tierline", *map(str, words)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main()
    out.flush()
    return Done(ended.value.code or 0, out.buffer.getvalue().decode(), err.getvalue())


def manager(store, shop=None, sku="A-17"):
    """Looks up the stock, and has a subagent place an order that needs approval."""
    shop = shop or Shop()
    buyer = Agent(Scripted(call("order", sku=sku, units=43), "Ordered."), name="buyer", tools=[shop.order])
    model = Scripted(call("stock", sku=sku), call("buyer", task=f"Order {sku}"), "Topped up.", "Again.")
    return Agent(model, name="manager", tools=[shop.stock, buyer], policy=Policy(ask=["order"]), store=store)


async def waiting(store, id, shop=None, sku="A-17"):
    session = manager(store, shop, sku).session(id)
    assert (await session.run(f"Top up {sku}", user="clerk")).status == "waiting"
    return session


async def completed(store, id, sku="A-17", **answer):
    session = await waiting(store, id, sku=sku)
    await session.answer("q1", **{"approve": True, "by": "approver"} | answer)
    assert (await session.resume()).status == "completed"
    return session


def sql(path, statement, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()
