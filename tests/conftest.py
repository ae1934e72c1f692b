import gc
import logging
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.clouds import go_offline
from tests.support.shop import Shop
from tests.support.wire import Wire
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

go_offline()  # Before any test module is imported, and before fixtures of a wider scope start processes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A job in the background ignores Ctrl-C, and so would every process that a test starts in order to interrupt it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The hub's token is also what downloads the test models.
PROVIDERS_OWN = {
    name
    for entry in ProviderCatalogue().entries.values()
    for name in (*entry.key_names, entry.base_url_env, entry.host_env, entry.token_env, entry.headers_env)
}
PROVIDERS_OWN.discard("HF_TOKEN")


@pytest.fixture(scope="session")
def data_homes(tmp_path_factory):
    """Apart from pytest's numbered folders, all of which it lists to number the next."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(autouse=True)
def own_environment(data_homes, monkeypatch):
    """No test sees the user's keys or touches the user's journals."""
    for name in list(os.environ):
        if name.startswith(("TIERLINE_", "OTEL_", "TEMPORAL_", "TRACEPARENT")) or name in PROVIDERS_OWN:
            monkeypatch.delenv(name)
    # The MCP SDK's server and an example in the docs lower these for the whole process.
    logging.root.setLevel(logging.WARNING)
    logging.getLogger("tierline").setLevel(logging.NOTSET)
    own = tempfile.mkdtemp(dir=data_homes)
    monkeypatch.setenv("XDG_DATA_HOME", own)
    monkeypatch.setenv("XDG_CONFIG_HOME", f"{own}/config")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", f"{own}/claude")
    monkeypatch.setenv("CODEX_HOME", f"{own}/codex")
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def postgres_url():
    """An empty database on a real server. A test that takes it is slow."""
    from tests.support.postgres import database

    with database() as url:
        yield url


@pytest.fixture
async def wire():
    yield (server := await Wire().start())
    await server.stop()


def pytest_addoption(parser):
    parser.addoption("--data", help="The folder of public data, for the tests under tests/data.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that stay, and the garbage collector would keep going through them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "data" and not config.getoption("data") else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report
