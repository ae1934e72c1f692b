"""Steps a second on SQLite and on a real Postgres on loopback, in turns, and what a step costs in rows and bytes.

A step is one request to a scripted model and one call of a tool that returns 1 KB, which does not compress. Both
stores are on the same disk, and wait for it as they do by default.
"""

import asyncio
import base64
import os
import sqlite3
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psycopg

from tierline import Agent, Budget, Policy, tool
from tierline.foundation.stores.postgres.pool import PostgresPool
from tierline.testing import Scripted, call
from tierline.testing.cluster.postgres import LocalPostgresServer

ROUNDS = 5
STEPS = 20  # Of one session.
CASES = [(1, "read"), (1, "write"), (32, "read"), (32, "write")]  # Sessions at once, and what the tool does.
SIZE = "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables"

statements = Counter[str]()


async def work(n: int) -> str:
    return base64.b64encode(os.urandom(768)).decode()


def think(messages: list[object]) -> object:
    done = len(messages) // 2
    return call("work", n=done) if done < STEPS - 1 else "Done."


async def timed(store: str, sessions: int, effect: str) -> tuple[float, float, int]:
    """Steps a second, this process's CPU for each, and their number."""
    tools, policy = [tool(work, effect=effect)], Policy(allow=["work"])
    agent = Agent(Scripted(think), tools=tools, policy=policy, budget=Budget(steps=STEPS), store=store)
    steps, start, cpu = 0, time.perf_counter(), time.process_time()
    while steps < 10 * STEPS:
        results = await asyncio.gather(*(agent.run("Work") for _ in range(sessions)))
        assert {result.status for result in results} == {"completed"}
        steps += sum(result.steps for result in results)
    return steps / (time.perf_counter() - start), (time.process_time() - cpu) / steps, steps


def count_statements() -> None:
    rows = PostgresPool.rows

    def counted(self: PostgresPool, query: str, *more: object, **options: object) -> object:
        statements[next((word for word in ("append", "inbox", "notify") if word in query), "other")] += 1
        return rows(self, query, *more, **options)

    PostgresPool.rows = counted


async def measure(file: Path, url: str, db: psycopg.Connection) -> None:
    stores, steps = {"SQLite": str(file), "Postgres": url}, 0
    (start,) = db.execute("SELECT pg_current_wal_lsn()").fetchone()
    print(f"Medians of {ROUNDS} rounds, in one process: steps a second (ms of its CPU for each)")
    for sessions, effect in CASES:
        rounds = [{name: await timed(store, sessions, effect) for name, store in stores.items()} for _ in range(ROUNDS)]
        steps += sum(one["Postgres"][2] for one in rounds)
        for name in stores:
            rate, cpu, _ = map(statistics.median, zip(*(one[name] for one in rounds), strict=True))
            print(f"{sessions:3} at once, {effect:5}  {name:8} {rate:6.0f} ({cpu * 1000:.1f})")
    with closing(sqlite3.connect(file)) as lite:
        query = "SELECT (SELECT count(*) FROM events), page_count * page_size FROM pragma_page_count, pragma_page_size"
        rows, size = lite.execute(query).fetchone()
    print(f"For each step, SQLite    {rows / steps:.1f} rows, {size / steps:,.0f} bytes")
    query = f"SELECT (SELECT count(*) FROM tierline.events), ({SIZE}), pg_current_wal_lsn() - %s::pg_lsn"
    rows, size, log = db.execute(query, [start]).fetchone()
    print(f"For each step, Postgres  {rows / steps:.1f} rows, {size / steps:,.0f} bytes, {log / steps:,.0f} of WAL")
    print("Statements:", ", ".join(f"{count / steps:.1f} {name}" for name, count in statements.most_common()))


def main() -> None:
    count_statements()
    with tempfile.TemporaryDirectory() as name:
        postgres = LocalPostgresServer(Path(name))
        postgres.start()
        try:
            with psycopg.connect(postgres.url(), autocommit=True) as db:
                asyncio.run(measure(Path(name) / "runs.db", postgres.url(), db))
        finally:
            postgres.stop()


if __name__ == "__main__":
    main()
