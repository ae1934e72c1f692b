"""Every channel shows the same run alike, live and from the store.

Each module in tests/support/view_contract puts the run through one channel's real renderer, and reads what came out.
"""

from importlib import import_module

import pytest

from tests.support.view_contract.scenario import EXPECTED, SUMMARY, run_long_session, run_scenario

CHANNELS = ["view", "terminal", "cli", "acp", "agui", "a2a", "chat", pytest.param("lab", marks=pytest.mark.slow)]


@pytest.mark.parametrize("source", ["live", "stored"])
@pytest.mark.parametrize("name", CHANNELS)
async def test_a_channel_shows_what_the_others_do(name, source, tmp_path):
    channel = import_module(f"tests.support.view_contract.{name}")
    scenario = await run_scenario(tmp_path / "runs.db")

    shown = await channel.show(scenario, getattr(scenario, source), tmp_path)

    assert "replies" in channel.SHOWS
    assert {field: getattr(shown, field) for field in channel.SHOWS} == {
        field: getattr(EXPECTED, field) for field in channel.SHOWS
    }
    assert EXPECTED.replies[-1] in shown.text
    assert SUMMARY not in shown.text


@pytest.mark.parametrize("source", ["live", "stored"])
@pytest.mark.parametrize("name", CHANNELS)
async def test_a_channel_shows_background_calls_waits_and_undos_as_the_others_do(name, source, tmp_path):
    channel = import_module(f"tests.support.view_contract.{name}")
    scenario = await run_long_session(tmp_path / "runs.db")

    shown = await channel.show(scenario, getattr(scenario, source), tmp_path)

    for field in channel.SHOWS & {"user_messages", "replies", "questions"}:
        assert getattr(shown, field) == getattr(scenario.expected, field)
    if "calls" in channel.SHOWS:  # A channel that only appends lists a background call where it ends.
        assert sorted(shown.calls) == sorted(scenario.expected.calls)
    assert "the signal paid:A-17" in shown.text.replace("The signal", "the signal")
    assert "Undoing 1 write." in shown.text


async def test_the_run_has_all_that_the_contract_is_about(tmp_path):
    events = (await run_scenario(tmp_path / "runs.db")).live

    assert [event.failure for event in events if event.type == "model.finished" and event.error] == [
        "transport",
        "overflow",
    ]
    assert [event.how for event in events if event.type == "context.compacted"] == ["summary"]
    assert [event.outcome for event in events if event.type == "tool.finished"] == ["ok", "ok", "ok", "unknown"]
    assert any(event.type == "text.reset" for event in events)
