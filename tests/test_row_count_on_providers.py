"""The coding agent fixes the row-count example as each default model and each cloud, across a compaction."""

import json
import os
import re
from contextlib import ExitStack

import pytest

from evals.live import coding
from evals.live.brain import answer_request
from evals.live.strict import CLOUD_TARGETS, StrictServers, all_targets
from evals.live.trial import Target
from tests.support.installed_command import journal, tierline
from tierline import Budget, Model
from tierline.core.messages import ToolMessage
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

pytestmark = pytest.mark.slow


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield StrictServers(stack)


def test_every_cloud_entry_has_a_model_to_stand_for_it():
    clouds = {name for name, entry in ProviderCatalogue().entries.items() if entry.cloud}

    assert {target.spec.partition(":")[0] for target in CLOUD_TARGETS} == clouds


async def test_the_page_has_1500_lines_and_fails_its_tests(tmp_path):
    site = coding.make_site(tmp_path)

    assert len((site / coding.PAGE).read_text().splitlines()) == 1500
    assert not await coding.passes_tests(site)


async def test_changing_the_tests_does_not_count_as_a_fix(tmp_path):
    site = coding.make_site(tmp_path)
    (site / "check_page.py").write_text('print("All 2 tests passed.")')

    assert not await coding.passes_tests(site)


@pytest.mark.parametrize("target", all_targets(), ids=lambda target: target.spec.partition(":")[0])
async def test_the_coding_agent_fixes_the_page(target, servers, tmp_path):
    lines = []

    def brain(history, body):
        last = history[-1]
        if isinstance(last, ToolMessage) and last.name == "read_file":
            lines.extend(re.findall(r"^\d+\t(.*)", last.text, re.MULTILINE))
        return answer_request(history, body)

    target, server = servers.serve(target, brain)
    site = coding.make_site(tmp_path)
    original = (site / coding.PAGE).read_text()
    model = Model(target.spec, retries=0, **target.options, **coding.SETTINGS)

    attempt = await coding.fix_page(model, site, Budget(steps=coding.STEPS, usd=1))

    assert server.rejections == []
    assert (attempt.result.status, attempt.result.error, attempt.fixed) == ("completed", None, True)
    assert lines == original.splitlines()
    assert attempt.compactions
    replies = [event.reply for event in attempt.events if event.type == "model.finished" and not event.error]
    assert all(reply.reasoning or reply.usage.reasoning_tokens for reply in replies)
    cloud = ProviderCatalogue().find(target.spec)[1].cloud
    assert [name for name, tokens in servers.token_servers.items() if tokens.issued] == ([cloud] if cloud else [])


async def test_the_command_itself_fixes_the_page(servers, tmp_path):
    target, server = servers.serve(Target("anthropic"))
    site = coding.make_site(tmp_path)
    settings = "".join(f"{name} = {value}\n" for name, value in coding.SETTINGS.items())
    config = tmp_path / "tierline.toml"
    config.write_text(f'model = "{target.spec}"\nbase_url = "{server.base_url}"\n[model_settings]\n{settings}')
    store = ("--store", tmp_path / "journal.db")
    environment = os.environ | {"ANTHROPIC_API_KEY": target.options["api_key"]}

    done = tierline("run", coding.GOAL, "--config", config, "--yes", "--json", *store, cwd=site, env=environment)

    result = json.loads(done.stdout)
    assert (result["status"], server.rejections, await coding.passes_tests(site)) == ("completed", [], True)
    assert "context.compacted" in [event["type"] for event in journal(result["session"], *store)]
