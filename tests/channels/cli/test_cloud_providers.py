import asyncio
import json

import pytest

from tests.support.clouds import entra_application
from tests.support.installed_command import tierline
from tests.support.wire import refuses, says
from tierline import ModelError
from tierline.foundation.doctor.advice import DoctorAdvice


@pytest.mark.slow
def test_models_says_which_credentials_a_cloud_takes_and_lists_only_what_the_entry_serves():
    lines = {line.split()[0]: line for line in tierline("models").stdout.splitlines()}
    assert ("Google credentials" in lines["vertex"], "AWS credentials or" in lines["bedrock"]) == (True, True)
    names = [row["name"] for row in json.loads(tierline("models", "azure-anthropic", "--json").stdout)]
    assert {name[:22] for name in names} == {"azure-anthropic:claude"}


@pytest.mark.slow
async def test_doctor_says_how_to_sign_in_and_connects_once_there_are_credentials(wire, monkeypatch):
    def connection():
        return json.loads(tierline("doctor", "--model", "azure-chat:m", "--json").stdout)["findings"][0]

    wire.responses += [says("ready"), *(refuses(400) for _ in range(20))]
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", wire.url)
    before = await asyncio.to_thread(connection)
    with entra_application():
        after = await asyncio.to_thread(connection)
    assert (before["status"], before["fix"][:14], after["status"]) == ("failed", "Run `az login`", "passed")


def test_a_clouds_model_gets_no_advice_for_a_server_of_ones_own():
    fixes = DoctorAdvice("vertex:m")
    missing = ModelError("It answered 404: No. Check the model's name and settings, and the base URL.", status=404)
    known = ModelError("It answered 404: No. Enable it in Model Garden.", status=404)
    known.advice = "Enable it in Model Garden."
    assert "GOOGLE_CLOUD_LOCATION" in fixes.for_error(missing)[1]
    assert fixes.for_error(known)[1] == "Enable it in Model Garden."
    assert "Ollama" not in fixes.tools + fixes.context + fixes.schema
