import json

import pytest

from tests.support.flowgram.mock_site import open_site
from tierline import Agent, FlowGram
from tierline.testing import Scripted


@pytest.fixture
async def site():
    async with open_site() as opened:
        yield opened


@pytest.fixture
def run():
    """Runs a document. The agent's model repeats its prompt in capitals. Gives the session and the result."""

    async def run(document, inputs=None, *, hosts=(), **options):
        model = Scripted(lambda messages: messages[-1].text.upper())
        session = Agent(model, strategy=FlowGram(document, hosts=hosts), **{"store": ":memory:"} | options).session()
        return session, await session.run(json.dumps(inputs or {}))

    return run
