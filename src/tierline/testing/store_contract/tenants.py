"""`TenantStoreContract`: what a store must do to keep tenants apart, if it has `tenant_sessions`."""

from datetime import timedelta
from typing import Any, cast

from tierline.core.store import SessionSummary, Store, TenantStore
from tierline.testing.store_contract.base import NOON, BaseStoreContract, async_test, ignore, record


class TenantStoreContract(BaseStoreContract):
    """The tests that a `TenantStore` must pass. Inherit from it as from `StoreContract`.

    Example:
        class TestMyTenants(TenantStoreContract):
            @pytest.fixture
            def store(self):
                return InMemoryStore()
    """

    @async_test
    async def test_a_summary_has_its_tenant_wherever_it_is_read(self, store: Store, other: Store) -> None:
        summary = await _add(store, "s", "Zürich's", due=NOON)

        assert await other.summary("s") == summary
        assert list(await other.sessions(9)) == [summary]
        assert list(await other.due(["agent"], NOON, 9)) == [summary]
        assert list(await cast(TenantStore, other).tenant_sessions("Zürich's", 9)) == [summary]

    @async_test
    async def test_a_tenants_listing_has_only_its_own_sessions(self, store: Store, other: Store) -> None:
        tenants = ["north", "North", "north ", "nort_", "%", "None", None]
        for number, tenant in enumerate(tenants):
            await _add(store, f"s{number}", tenant)

        assert [await _listed(other, tenant) for tenant in tenants] == [[f"s{n}"] for n in range(len(tenants))]
        assert await _listed(other, "south") == []
        assert len(await other.sessions(9)) == len(tenants)

    @async_test
    async def test_a_tenants_listing_is_filtered_before_the_limit_and_comes_in_pages(self, store: Store) -> None:
        await _add(store, "a", "north", owner="clerk", questions=1)
        await _add(store, "b", "north", owner="clerk")
        await _add(store, "c", "north", owner="manager", questions=1, updated=NOON + timedelta(1))
        await _add(store, "d", "south", owner="clerk", questions=1, updated=NOON + timedelta(2))
        await _add(store, "e", None, owner="clerk", questions=1, updated=NOON + timedelta(3))

        assert await _listed(store, "north", 2) == ["c", "b"]
        assert await _listed(store, "north", 2, before=(NOON, "b")) == ["a"]
        assert await _listed(store, "north", 1, owner="clerk") == ["b"]
        assert await _listed(store, "north", 2, asking=True) == ["c", "a"]
        assert await _listed(store, "north", 1, owner="clerk", asking=True) == ["a"]
        assert await _listed(store, None, owner="clerk", asking=True) == ["e"]

    @async_test
    async def test_the_tenant_outlasts_later_appends_and_an_erasure(self, store: Store, other: Store) -> None:
        await _add(store, "s", "north")
        lease = await store.acquire("s", ignore)
        await store.append(lease, [record(2)])
        assert await _listed(other, "north") == ["s"]

        erased = SessionSummary("s", "", "", "erased", NOON, tenant="north")
        await store.erase(lease, record(3), erased)

        assert (await other.summary("s"), await _listed(other, None)) == (erased, [])

    @async_test
    async def test_a_removed_sessions_id_can_go_to_another_tenant(self, store: Store, other: Store) -> None:
        for tenant in ("north", None):
            await _add(store, "s", tenant)
            lease = await store.acquire("s", ignore)
            await store.remove(lease)
            await store.release(lease)
        await _add(store, "s", "south")

        assert [await _listed(other, tenant) for tenant in ("north", None, "south")] == [[], [], ["s"]]


async def _add(store: Store, session: str, tenant: str | None, **fields: Any) -> SessionSummary:
    summary = SessionSummary(session, "agent", "goal", "waiting", NOON, tenant=tenant)._replace(**fields)
    lease = await store.acquire(session, ignore)
    await store.append(lease, [record(1)], summary=summary)
    await store.release(lease)
    return summary


async def _listed(store: Store, tenant: str | None, limit: int = 9, **filters: Any) -> list[str]:
    return [summary.session for summary in await cast(TenantStore, store).tenant_sessions(tenant, limit, **filters)]
