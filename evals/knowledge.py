"""Measures a knowledge index of a given size: the time to build and search it, and the memory that it takes.

The files, the store and the search are the real ones. The text and the vectors are synthetic, since embedding
100,000 chunks takes hours on a small machine. `--models` times the real embedder and reranker, which add to each query.
"""

import argparse
import asyncio
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from tierline import Embedder, Knowledge
from tierline.capabilities.knowledge.chunking import split_into_chunks
from tierline.capabilities.knowledge.source_files import SETTLE_SECONDS
from tierline.foundation.search.reranker import rerank_scores

WIDTH, PER_FILE, WORDS, QUERIES = 384, 100, 30_000, 40
PROSE = Path(__file__).parents[1] / "docs/architecture.md"


class Synthetic:
    name, secrets = "synthetic", ()

    async def embed(self, texts):
        return [np.random.default_rng(zlib.crc32(text.encode())).random(WIDTH).tolist() for text in texts]


def words(random, shape):
    """Words that are as unevenly common as those of English, once its 50 commonest are left out."""
    ranks = np.arange(50, 50 + WORDS)
    return [
        " ".join(f"w{rank}" for rank in row) for row in random.choice(ranks, shape, p=1 / ranks / (1 / ranks).sum())
    ]


async def timed(works):
    """The median and the 95th percentile, and the median of the processor's time, which a busy machine spares."""
    wall, processor = [], []
    for work in works:
        start, used = time.perf_counter(), time.process_time()
        await work
        wall.append(1000 * (time.perf_counter() - start))
        processor.append(1000 * (time.process_time() - used))
    high = f", p95 {np.percentile(wall, 95):,.0f} ms" if len(wall) > 1 else ""
    return f"{statistics.median(wall):,.0f} ms{high} (processor {statistics.median(processor):,.0f} ms)"


def peak():
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6:,.0f} MB"


def opened(folder):
    return Knowledge(folder / "docs", embedder=Synthetic(), store=folder / "index.db")


async def build(folder, chunks):
    random = np.random.default_rng(0)
    for number in range(chunks // PER_FILE):
        (file := folder / f"docs/part{number % 10}/{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n\n".join(words(random, (PER_FILE, 110))))
    await asyncio.sleep(SETTLE_SECONDS)
    print(f"{chunks:,} chunks in {chunks // PER_FILE:,} files")
    print("  index, without embedding:", await timed([opened(folder).index()]))
    print(f"  on disk: {(folder / 'index.db').stat().st_size / 1e6:,.0f} MB", flush=True)


async def search(folder):
    knowledge, queries = opened(folder), words(np.random.default_rng(1), (QUERIES, 6))
    print("  peak memory before a search:", peak())
    print("  first search:", await timed([knowledge.search("w50")]))
    print("  search:", await timed(knowledge.search(query) for query in queries))
    print("  search in a tenth of it:", await timed(knowledge.search(query, under="part3") for query in queries))
    print("  of which looking for changes:", await timed(knowledge.index() for _ in queries))
    print("  peak memory:", peak(), flush=True)


async def models():
    texts = list(split_into_chunks(PROSE.read_text("utf-8") * 3))[:20]
    embedder, query = Embedder("local"), "What happens to a write that was interrupted?"
    await embedder.embed([query])
    print("embed a query:", await timed(embedder.embed([query]) for _ in range(QUERIES)))
    print("peak memory with the embedder:", peak())
    print("embed 20 chunks:", await timed(embedder.embed(texts) for _ in range(3)))
    await rerank_scores(query, [])
    print("rerank 20 chunks:", await timed(rerank_scores(query, texts) for _ in range(3)))
    print("peak memory with the reranker too:", peak())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chunks", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--models", action="store_true")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.models:
        asyncio.run(models())
    elif options.step:
        folder = Path(options.step[1])
        asyncio.run(build(folder, *options.chunks) if options.step[0] == "build" else search(folder))
    else:
        for chunks in options.chunks:
            with tempfile.TemporaryDirectory() as folder:
                for step in ("build", "search"):  # Each in a new process, whose peak of memory is then its own.
                    subprocess.run([sys.executable, __file__, str(chunks), "--step", step, folder], check=True)


if __name__ == "__main__":
    main()
