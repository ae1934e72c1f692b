import pytest
import pytest_asyncio

from tests.support.acp_editor import ACPTestProvider, start_editor


@pytest.fixture(scope="module")
def provider():
    with ACPTestProvider() as provider:
        yield provider


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(provider, tmp_path_factory):
    async with start_editor(provider, tmp_path_factory.mktemp("home")) as editor:
        yield editor


@pytest_asyncio.fixture(loop_scope="module")
async def editor(running):
    """One process serves a whole file of tests, each in a folder of its own."""
    await running.initialize(session={"notices": {}})
    return running
