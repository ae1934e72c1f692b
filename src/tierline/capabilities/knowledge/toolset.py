"""`Knowledge`: document search, as Python calls and as tools. By default a search first updates the index."""

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from tierline.capabilities.function_tools import tool
from tierline.capabilities.knowledge.cited_answers import answer_tool
from tierline.capabilities.knowledge.indexer import IndexProgress, IndexReport, KnowledgeIndexer
from tierline.capabilities.knowledge.retrieval import MAX_RESULTS, retrieve
from tierline.core.context import Context
from tierline.core.errors import UsageError
from tierline.core.knowledge import KnowledgeFilter, KnowledgeStore, Passage
from tierline.core.messages import ModelBackend
from tierline.core.tools import Tool, checked_tool_name
from tierline.foundation.documents import DocumentKind
from tierline.foundation.models.model import Model
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.stores.postgres.url import is_postgres_url, reject_unsupported_url
from tierline.foundation.system.concurrency import LoopLocalLock
from tierline.foundation.system.dirs import user_cache_dir
from tierline.foundation.system.extras import require_extra
from tierline.foundation.system.paths import PathName, real_path

MAX_QUERY = 2000  # Characters.
MAX_WARNINGS = 10  # Files that a run is told of by name.


class Knowledge:
    """A tool that searches the documents in a folder. Nothing is read or loaded until it is first needed.

    Args:
        path: The folder.
        name: The tool's name.
        description: The tool's description. Say what the documents are about.
        embedder: An `Embedder` or its name. With None, the search is by keywords alone.
        mask: Hide e-mail addresses and phone numbers, before anything is stored or embedded.
        rerank: Put the best passages in order with a cross-encoder, which takes longer.
        exclude: Patterns for files and folders to leave out, such as `drafts` or `*.json`.
        refresh: Look for changes before every search. Otherwise only `index` does.
        store: A file or a postgresql:// URL for the index, or a store. By default a file in the user's cache.

    Example:
        handbook = Knowledge("handbook", description="Search the rules for returns and shipping.")
        agent = Agent(model, tools=[handbook])
    """

    def __init__(
        self,
        path: PathName,
        *,
        name: str = "search_knowledge",
        description: str = "Search the documents. Returns passages, each with its source.",
        embedder: Embedder | str | None = "local",
        mask: bool = False,
        rerank: bool = False,
        exclude: Iterable[str] = (),
        refresh: bool = True,
        store: PathName | KnowledgeStore | None = None,
    ) -> None:
        require_extra("knowledge", "Knowledge", "fastembed", "markdownify", "pypdf", "docx")
        root = real_path(os.path.expanduser(path))
        if not root.is_dir():
            raise UsageError(f"{root} is not a folder. Name the folder that holds the documents.")
        if isinstance(exclude, str):
            raise UsageError(f"exclude must be a list. Write exclude=[{exclude!r}].")
        if store is None or isinstance(store, str | os.PathLike):
            store = _open_index_store(store, hashlib.sha256(os.fsencode(root)).hexdigest()[:32])
        embedder = Embedder(embedder) if isinstance(embedder, str) else embedder
        patterns = [PurePosixPath(pattern).as_posix() for pattern in exclude]
        self._indexer = KnowledgeIndexer(root, patterns, store, embedder, bool(mask))
        self._name = checked_tool_name(name)
        self._description = description
        self._rerank = rerank
        self._refresh = refresh
        self._index_lock = LoopLocalLock()

    @property
    def secrets(self) -> Sequence[str]:
        return self._indexer.embedder.secrets if self._indexer.embedder else ()

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The search tool."""
        return [self._tool]

    async def index(self, progress: IndexProgress | None = None) -> IndexReport:
        """Take in the files that were added, changed or deleted. `progress(source, done, total)` is told as it goes."""
        async with self._index_lock.for_running_loop():
            return await self._indexer.update(progress or (lambda *_: None))

    async def search(
        self,
        query: str,
        *,
        limit: int = 5,
        under: str = "",
        kinds: Iterable[DocumentKind] = (),
        modified_after: datetime | None = None,
    ) -> list[Passage]:
        """The best passages among those that pass the filters, best first.

        Args:
            query: A question, or some words.
            limit: The most passages.
            under: Only this file or folder, by its path in the knowledge folder.
            kinds: Only these formats, such as `["pdf", "docx"]`.
            modified_after: Only files that were changed since then.

        Example:
            passages = await Knowledge("handbook", embedder=None).search("returns", limit=3)
        """
        where = _validate_search(query, limit, under, kinds, modified_after)
        if self._refresh:
            await self.index()
        return await self._retrieve(query, where, limit)

    def answer_tool(
        self,
        name: str = "answer_question",
        *,
        description: str = "Answer a question from the documents, with its sources.",
        model: ModelBackend | str | None = None,
    ) -> Tool:
        """A subagent that searches and answers with citations. It uses `model`, or else that of its caller."""
        return answer_tool(self._tool, name, description, Model(model) if isinstance(model, str) else model)

    async def _retrieve(self, query: str, where: KnowledgeFilter, limit: int) -> list[Passage]:
        if not self._refresh:
            await self._indexer.prepare()
        found = await retrieve(self._indexer, query, where, limit, self._rerank)
        if not (found or self._refresh or await self._indexer.store.documents()):
            raise UsageError("Nothing is indexed with these settings. Call index() first, or leave refresh on.")
        return found

    @functools.cached_property
    def _tool(self) -> Tool:
        # The first search may have a whole folder to embed, and it reports its progress.
        built = tool(self._search, effect="read", name=self._name, description=self._description, timeout=None)
        return replace(built.as_tool(), secrets=self.secrets)

    async def _search(
        self, ctx: Context, query: str, under: str = "", kind: DocumentKind | None = None, limit: int = 5
    ) -> dict[str, Any]:
        """
        Args:
            under: Only this file or folder.
        """
        where = _validate_search(query, limit, under, [kind] if kind else [], None)
        notes = []
        if self._refresh and (problems := (await self.index(functools.partial(_show_progress, ctx))).problems):
            for source in list(problems)[:MAX_WARNINGS]:
                ctx.warn(f"Cannot index {source}: {problems[source]}")
            if len(problems) > MAX_WARNINGS:
                ctx.warn(f"Cannot index {len(problems) - MAX_WARNINGS:,} more files. Knowledge.index() lists them all.")
            notes.append(f"Files that could not be read, and were not searched: {len(problems):,}.")
        if not (found := await self._retrieve(query, where, limit)):
            advice = "Try other words." if where == KnowledgeFilter() else "Try other words, or no filter."
            notes.append(f"Nothing matches. {advice}")
        passages = [{"source": each.source, "place": each.place, "text": each.text} for each in found]
        return {"passages": passages, "note": " ".join(notes)} if notes else {"passages": passages}


def _open_index_store(where: PathName | None, folder: str) -> KnowledgeStore:
    location = os.fspath(user_cache_dir() / "knowledge" / f"{folder}.db" if where is None else where)
    if is_postgres_url(location):
        require_extra("postgres", "A knowledge index in Postgres", "psycopg")
        from tierline.foundation.stores.postgres.knowledge import PostgresKnowledgeIndex

        return PostgresKnowledgeIndex(location, folder)
    from tierline.foundation.stores.sqlite.knowledge import SqliteKnowledgeIndex  # It imports numpy.

    reject_unsupported_url(location, "index")
    if location == ":memory:":
        raise UsageError("A knowledge index cannot be kept in memory. Name a file, or leave store out.")
    return SqliteKnowledgeIndex(Path(os.path.expanduser(location)).absolute())


def _show_progress(ctx: Context, source: str, done: float, total: int) -> None:
    ctx.progress(f"Indexing {source}", done=done, total=total)


def _validate_search(
    query: object, limit: int, under: str, kinds: Iterable[str], after: datetime | None
) -> KnowledgeFilter:
    if not isinstance(query, str) or not query.strip() or len(query) > MAX_QUERY:
        raise UsageError(f"The query must be text of 1 to {MAX_QUERY:,} characters. Say briefly what to look for.")
    if type(limit) is not int or not 1 <= limit <= MAX_RESULTS:
        raise UsageError(f"limit must be a whole number from 1 to {MAX_RESULTS}, not {limit!r:.60}.")
    if isinstance(kinds, str) or not set(listed := tuple(kinds)) <= set(get_args(DocumentKind)):
        raise UsageError(f"kinds must be a list of some of {', '.join(get_args(DocumentKind))}, not {kinds!r:.60}.")
    if not isinstance(after, datetime | None):
        raise UsageError(f"modified_after must be a datetime, not {after!r:.60}.")
    folder = "/".join(part for part in os.fspath(under).replace("\\", "/").split("/") if part not in ("", "."))
    return KnowledgeFilter(folder, listed, after.timestamp() if after else None)
