"""Each of our stores passes the contracts that ship in `tierline.testing`."""

import pytest

from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.testing import (
    MemoryStoreContract,
    SignalMailboxContract,
    StoreContract,
    TenantStoreContract,
    UsageLedgerContract,
)


class AllContracts(StoreContract, MemoryStoreContract, SignalMailboxContract, TenantStoreContract, UsageLedgerContract):
    pass


class TestInMemory(AllContracts):
    @pytest.fixture
    def store(self):
        return InMemoryStore()


class TestSqlite(AllContracts):
    @pytest.fixture
    def store(self, tmp_path):
        return SqliteStore(tmp_path / "a folder?" / "s#1.db")


class TestSqliteWithTwoConnections(TestSqlite):
    @pytest.fixture
    def other(self, store):
        return SqliteStore(store.path)


@pytest.mark.slow
class TestPostgres(AllContracts):
    @pytest.fixture
    def store(self, postgres_url):
        return PostgresStore(postgres_url)

    @pytest.fixture
    def other(self, postgres_url):
        return PostgresStore(postgres_url)
