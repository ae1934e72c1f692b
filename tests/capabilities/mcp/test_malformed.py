import json
import sys
from pathlib import Path

import pytest

from tests.capabilities.mcp.servers import agent, lines, values
from tests.shop import of_type
from tierline import MCP
from tierline.testing import call

pytestmark = pytest.mark.slow

SOUND = {"result": {"content": [{"type": "text", "text": "Fine."}]}}


def say(reply):
    return call("say", reply=json.dumps(reply))


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    return tmp_path_factory.mktemp("garbled") / "effects"


@pytest.fixture(scope="module")
def server(effects):
    command = [sys.executable, str(Path(__file__).with_name("garbled.py"))]
    return MCP(command=command, env={"EFFECTS": str(effects)}, timeout=2)


@pytest.mark.parametrize(
    ("result", "why"),
    [
        ({}, "not MCP"),
        ({"content": "Done."}, "not MCP"),
        ({"content": [{"type": "text"}]}, "not MCP"),
        ({"content": [{"type": "text", "text": 5}]}, "not MCP"),
        ({"content": [{"type": "hologram"}]}, "not MCP"),
        ({"content": [], "isError": "perhaps"}, "not MCP"),
        ({"resultType": "input_required"}, "not MCP"),
        ({"content": [{"type": "text", "text": "\ud800"}]}, "undecodable"),
        ("Done.", "timed out"),  # The SDK takes this line for noise.
    ],
)
async def test_a_write_with_a_malformed_result_is_unknown_is_not_repeated_and_spoils_no_other_call(
    server, effects, result, why
):
    effects.unlink(missing_ok=True)
    session = agent([server], say({"result": result}), say(SOUND)).session()

    waiting = await session.run("go")

    (finished,) = await of_type(session, "tool.finished")
    assert (finished.outcome, why in finished.value, lines(effects)) == ("unknown", True, ["called"])
    assert [question.cause for question in waiting.questions] == ["unknown_outcome"]
    assert await values([server], say(SOUND)) == ["Fine."]


async def test_an_image_that_is_not_base64_is_left_out_and_the_rest_is_kept(server):
    content = [{"type": "image", "data": "!é", "mimeType": "image/png"}, {"type": "text", "text": "A chart."}]

    assert await values([server], say({"result": {"content": content}})) == [
        "[Left out, as it cannot be shown: image/png, 0 bytes]\nA chart."
    ]
