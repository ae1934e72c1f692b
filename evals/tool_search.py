"""Scores tool search on ToolE. The half of the queries that is reported is never the half that is tuned on.

ToolE is from MetaTool (Huang et al., arXiv 2310.03128, MIT licence).
"""

import argparse
import asyncio
import csv
import hashlib
import json
import math
import sqlite3
from array import array
from contextlib import closing
from pathlib import Path

import numpy as np

from tierline.capabilities.tool_index import ToolIndex, split_clauses
from tierline.core.messages import ToolSpec
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.system.dirs import user_cache_dir

TOP = 5


class Remembering(Embedder):
    """The local embedder, with its vectors kept in a database so that a second evaluation is quick."""

    def __init__(self, db):
        super().__init__("local")
        self._db = db
        db.execute("CREATE TABLE IF NOT EXISTS vectors (model, text, vector, PRIMARY KEY (model, text))")

    async def embed(self, texts):
        new = sorted({text for text in texts if not self._find(text)}, key=len)
        for start in range(0, len(new), 256):
            batch = new[start : start + 256]
            rows = zip(batch, await super().embed(batch), strict=True)
            with self._db:
                self._db.executemany(
                    "REPLACE INTO vectors VALUES (?, ?, ?)", [(self.name, text, array("f", v)) for text, v in rows]
                )
        return [array("f", self._find(text)[0]) for text in texts]

    def _find(self, text):
        return self._db.execute("SELECT vector FROM vectors WHERE model = ? AND text = ?", [self.name, text]).fetchone()


def load(data):
    """The tools, and each kind of query as pairs of its text and the tools that are right for it."""
    folder = Path(data) / "toole"
    described = json.loads((folder / "plugin_des.json").read_text("utf-8"))
    with (folder / "all_clean_data.csv").open(encoding="utf-8", newline="") as file:
        single = [(row["Query"], {row["Tool"]}) for row in csv.DictReader(file)]
    multi = json.loads((folder / "multi_tool_query_golden.json").read_text("utf-8"))
    specs = [ToolSpec(name, description, {}) for name, description in described.items()]
    return specs, {"single": single, "multi": [(row["query"], set(row["tool"])) for row in multi]}


def half(queries, which, sample):
    """The last byte of a query's hash decides its half, and the first bytes its place, so a sample never changes."""
    hashed = sorted(((hashlib.sha256(pair[0].encode()).digest(), pair) for pair in queries), key=lambda row: row[0])
    return [pair for digest, pair in hashed if digest[-1] % 2 == (which == "held-out")][: sample or None]


def ndcg(ranked, right):
    gains = [1 / math.log2(place + 2) for place in range(TOP)]
    return sum(gain for gain, name in zip(gains, ranked, strict=False) if name in right) / sum(gains[: len(right)])


async def scores(specs, queries, embedder):
    """For each method, the nDCG of each query."""
    texts = [text.strip() for text, _ in queries]
    await embedder.embed(
        [part for text in texts for part in [text, *split_clauses(text)]]
    )  # In batches, which is quicker.
    tools = np.array(await embedder.embed([f"{spec.name}: {spec.description}" for spec in specs]))
    nearest = np.argsort(-np.array(await embedder.embed(texts)) @ tools.T)[:, :TOP]
    keywords, hybrid = ToolIndex(specs, None), ToolIndex(specs, embedder)
    rankings = {
        "keywords": [await keywords.search(text, TOP) for text in texts],
        "MiniLM": [[specs[at].name for at in row] for row in nearest],
        "hybrid": [await hybrid.search(text, TOP) for text in texts],
    }
    rights = [right for _, right in queries]
    return {method: np.array(list(map(ndcg, ranked, rights))) for method, ranked in rankings.items()}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The folder that holds toole/.")
    parser.add_argument("--half", choices=["held-out", "tuning"], default="held-out")
    parser.add_argument("--sample", type=int, default=3000, help="The most queries of each kind, or 0 for all.")
    options = parser.parse_args()
    if not (Path(options.data) / "toole").is_dir():
        parser.error(f"{options.data} has no folder toole. Name the folder that holds it.")
    specs, kinds = load(options.data)
    user_cache_dir().mkdir(parents=True, exist_ok=True)
    print(f"nDCG@{TOP} over {len(specs)} tools, on the {options.half} half, with 95% intervals")
    with closing(sqlite3.connect(user_cache_dir() / "tool-search-eval.db")) as db:
        for kind, queries in kinds.items():
            chosen = half(queries, options.half, options.sample)
            for method, each in (await scores(specs, chosen, Remembering(db))).items():
                margin = 1.96 * each.std() / math.sqrt(len(each))
                print(f"{kind:7}{len(each):7,} queries  {method:9}{each.mean():.3f} ± {margin:.3f}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
