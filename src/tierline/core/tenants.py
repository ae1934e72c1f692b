"""Tenants: the customers of one application, whose users may have the same names and must share nothing.

A session belongs to one tenant, or to none, from its creation. Whatever is kept under a name outside a session, such as
notes, rates and spending, is kept under the `scoped_name`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import overload

from tierline.core.json_values import checked_name
from tierline.core.memory import MemoryNote, MemoryStore

_SEPARATOR = "\x1f"  # It is not printable, so no name holds it.


def checked_tenant(tenant: object) -> str | None:
    return None if tenant is None else checked_name(tenant, "A tenant")


@overload
def scoped_name(tenant: str | None, name: str) -> str: ...
@overload
def scoped_name(tenant: str | None, name: None) -> str | None: ...
def scoped_name(tenant: str | None, name: str | None) -> str | None:
    """A name that no other tenant's equals. Without a tenant it is the name itself."""
    return name if tenant is None else f"{tenant}{_SEPARATOR}{name or ''}"


def scoped_notes(notes: MemoryStore, tenant: str | None) -> MemoryStore:
    return notes if tenant is None else TenantMemoryStore(notes, tenant)


@dataclass(frozen=True)
class TenantMemoryStore:
    """One tenant's part of a store's notes."""

    _notes: MemoryStore
    _tenant: str

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        return await self._notes.add(scoped_name(self._tenant, user), key, text, written, taint)

    async def read(self, user: str | None) -> Sequence[MemoryNote]:
        return await self._notes.read(scoped_name(self._tenant, user))

    async def remove(self, user: str | None, number: int) -> bool:
        return await self._notes.remove(scoped_name(self._tenant, user), number)

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        await self._notes.keep_vectors(scoped_name(self._tenant, user), recipe, vectors)

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        return await self._notes.cosines(scoped_name(self._tenant, user), recipe, vector)
