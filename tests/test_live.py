"""`make live` against the strict provider: its checks pass, each can fail, and the right party gets the blame."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from evals.live import checks
from evals.live.__main__ import check_model
from evals.live.brain import answer_request
from evals.live.checks import CHECKS
from evals.live.strict import StrictServers
from evals.live.trial import Outcome, Target
from tests.support.wire import DONE, delta, fragment, says
from tierline import ModelError, Reply
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


@pytest.fixture
def live(tmp_path):
    def run(*arguments, **variables):
        command = [sys.executable, "-m", "evals.live", "--logs", tmp_path, *arguments]
        root = Path(__file__).parents[1]
        return subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.fixture
def check(tmp_path):
    """Run checks on a strict provider with this brain, and return their column of the table."""

    async def run(names, answer=answer_request, spec="anthropic", cap=1.0, **options):
        with ExitStack() as stack:
            target, _ = StrictServers(stack).serve(Target(spec, options), answer)
            return await check_model(target, {name: CHECKS[name] for name in names}, cap, tmp_path / "wire.jsonl")

    return run


def rows(table):
    return {name: cells for name, *cells in (re.split(r"  +", line) for line in table.splitlines()) if name in CHECKS}


def outcomes(column):
    return [verdict.outcome for verdict in column.verdicts.values()]


def refuse_files(history, body):
    if history[0].files:
        raise ModelError("This model reads only text.")
    return answer_request(history, body)


def test_every_check_passes_on_some_provider_and_fails_on_none(live):
    specs = [
        "anthropic",
        "openai",
        "vertex:gemini-3-flash-preview",
        "mistral",
        "bedrock-converse:anthropic.claude-haiku-4-5",
    ]

    done = live("--strict", "--web-search", *(f"--model={spec}" for spec in specs))

    assert done.returncode == 0, done.stdout + done.stderr
    assert [name for name, cells in rows(done.stdout).items() if "ok" in cells] == list(CHECKS)
    assert done.stdout.endswith("No hosted provider was called, and nothing was paid.\n")


def test_with_no_key_it_says_what_to_set(live):
    done = live()

    assert (done.returncode, done.stdout) == (2, "")
    assert ("ANTHROPIC_API_KEY" in done.stderr, "--strict" in done.stderr) == (True, True)


def test_a_provider_whose_key_is_set_is_checked_and_a_refusal_fails_the_run(live, tmp_path):
    key = "sk-test-0123456789abcdef"
    with StrictProvider(ModelError("This field is unknown."), provider="anthropic", token=key) as server:
        done = live(ANTHROPIC_API_KEY=key, ANTHROPIC_BASE_URL=server.base_url)

    assert (done.returncode, len(server.requests)) == (1, 1)
    assert list(rows(done.stdout).values()) == [["REFUSED"], *[["-"]] * (len(CHECKS) - 2)]
    assert "This field is unknown." in " ".join(done.stdout.split())
    assert [key in log.read_text() for log in tmp_path.glob("*.jsonl")] == [False]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--base-url", "http://127.0.0.1:1"],
        ["--strict", "--model", "openai", "--base-url", "http://127.0.0.1:1"],
        ["--strict", "--model", "no-such-provider:m"],
        ["--strict", "--check", "no such check"],
        ["--strict", "--usd", "nan"],
        ["--only"],
    ],
    ids=" ".join,
)
def test_wrong_arguments_are_explained(live, arguments):
    done = live(*arguments)

    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)


async def test_a_model_that_does_not_do_as_asked_fails_every_check_of_ability(check):
    # The other checks ask nothing of the model, and have their own tests below.
    others = ("streaming", "tool_choice=none", "bad key", "cache read by a second session")
    names = [name for name in CHECKS if name not in others]

    column = await check(names, lambda history, body: Reply("I would rather not."), "anthropic:claude-haiku-4-5")

    assert {name: verdict.outcome for name, verdict in column.verdicts.items()} == dict.fromkeys(
        names, Outcome.MODEL
    ) | {
        "parallel calls": Outcome.NOT_RUN  # It needs a single call to work.
    }


async def test_a_reply_without_text_fails_streaming(check):
    assert outcomes(await check(["streaming"], lambda history, body: Reply())) == [Outcome.MODEL]


async def test_a_call_against_the_tool_choice_fails(check):
    def disobey(history, body):
        return Reply("Done.") if history[1:] else Reply(tool_calls=(call("locker_code", locker=7),))

    assert outcomes(await check(["tool_choice=none"], disobey)) == [Outcome.MODEL]


@pytest.mark.parametrize(("field", "outcome"), [("reasoning_content", Outcome.OK), ("", Outcome.UNSUPPORTED)])
async def test_thinking_counts_as_carried_only_if_it_is_in_the_next_request(
    wire, tmp_path, monkeypatch, field, outcome
):
    monkeypatch.setattr(checks, "_new_code", lambda: "123456")
    thinking = delta(reasoning_content="The primes add up to one hundred and twelve.")
    asking = [thinking, fragment('{"locker": 112}', "locker_code", id="a", index=0), delta("tool_calls"), DONE]
    wire.responses += [asking, says("123456")]
    lenient = {"base_url": wire.url, "reasoning_field": field}
    target = Target("lenient:m", {"providers": {"lenient": lenient}, "price": {"input": 0}})

    column = await check_model(target, {"thinking": checks.thinking_through_a_call}, 1, tmp_path / "wire.jsonl")

    assert outcomes(column) == [outcome]


async def test_a_cache_that_is_never_read_is_our_fault(check, monkeypatch):
    monkeypatch.setattr(checks, "CACHE_READERS", 1)

    assert outcomes(await check(["cache read by a second session"], cache=False)) == [Outcome.WRONG]


async def test_a_bad_key_that_is_not_sorted_as_auth_is_our_fault(tmp_path):
    with StrictProvider(ModelError("Something is wrong.")) as server:
        target = Target("openai-chat:m", {"base_url": server.base_url, "price": {"input": 0}})
        column = await check_model(target, {"bad key": CHECKS["bad key"]}, 1, tmp_path / "wire.jsonl")

    assert outcomes(column) == [Outcome.WRONG]


@pytest.mark.parametrize(("spec", "outcome"), [("anthropic", Outcome.REFUSED), ("together", Outcome.UNSUPPORTED)])
async def test_a_refused_file_is_our_fault_only_on_a_model_that_is_known_to_read_files(check, spec, outcome):
    assert outcomes(await check(["oversized image", "PDF"], refuse_files, spec)) == [outcome, outcome]


async def test_a_refusal_in_one_of_doctors_probes_is_our_fault(check):
    def refuse_tools(history, body):
        if "tools" in body:
            raise ModelError("No such field.")
        return answer_request(history, body)

    assert outcomes(await check(["streaming", "tool call"], refuse_tools)) == [Outcome.OK, Outcome.REFUSED]


@pytest.mark.parametrize("first", ["text, usage and price", "streaming"])
async def test_no_request_is_sent_that_could_pass_the_cap(check, first):
    column = await check([first, "PDF"], cap=0.001)

    assert (outcomes(column), column.usd) == ([Outcome.ERROR, Outcome.NOT_RUN], 0)


async def test_the_checks_share_one_cap(check):
    cap = 0.05

    column = await check(["cache read by a second session", "coding task", "PDF"], cap=cap)

    assert outcomes(column) == [Outcome.OK, Outcome.ERROR, Outcome.NOT_RUN]
    assert 0 < column.usd < cap


@pytest.mark.parametrize("first", ["text, usage and price", "streaming"])
async def test_a_model_of_unknown_price_is_not_called(check, first, tmp_path):
    column = await check([first], spec="openai-chat:unheard-of")

    assert ("--price" in column.verdicts[first].reason, (tmp_path / "wire.jsonl").read_text()) == (True, "")
