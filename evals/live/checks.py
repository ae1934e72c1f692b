"""The cases of the contract suite, asked in words so that a real model can answer them.

A check passes only on evidence that the model could not have guessed, or that the provider itself reports.
"""

import asyncio
import json
import random
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, Field, create_model

from evals.live import coding
from evals.live.samples import one_line_pdf, two_colour_image
from evals.live.trial import CappedModel, CheckError, Outcome, Trial, require
from tierline import Context, Policy, Reply, tool
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Tool
from tierline.foundation.doctor.probes import ModelProber
from tierline.foundation.models.parsing.repairs import ReplyRepair
from tierline.foundation.models.settings import ReasoningEffort

Check = Callable[[Trial], Awaitable[str | None]]

READY = "Reply with the one word: ready"
COLOURS = ("red", "green", "blue", "yellow", "black")
OVERSIZED = 9000  # Pixels. Anthropic refuses a side over 8,000.
NULLABLE_FIELDS = 20  # Some of Claude's models refuse a schema with more than 16.
CACHED_TOKENS = 4600  # No provider needs more than 4,096 to cache a prompt.
CACHE_READERS = 3  # A provider may miss its cache now and then.
PROBE_THINKING = 3072  # Tokens on top of the probes' own limit, since the default models think unasked.
RIDDLE = (
    "My locker's number is the sum of the prime numbers between 10 and 30. Work it out, look up that locker's code "
    "with the tool, and tell me the code."
)


class Lockers:
    """Tools whose results are new in each check."""

    def __init__(self) -> None:
        self.code = _new_code()
        self.calls = 0

        @tool(effect="read")
        def locker_code(locker: int) -> str:
            """Look up the code of one locker."""
            self.calls += 1
            return f"The code is {self.code}."

        self.tool = locker_code


@tool(effect="read")
def opening_hours() -> str:
    """Tell when the building is open."""
    return "From 8 to 18."


async def text_usage_and_price(trial: Trial) -> None:
    try:
        answer = await trial.ask(READY)
    except CheckError as error:
        if error.outcome in (Outcome.REFUSED, Outcome.ERROR):
            trial.stopped = trial.stopped or "The first request failed."
        raise
    reply = trial.replies[-1]
    require(ReplyRepair.USAGE_ESTIMATED not in reply.repairs, Outcome.WRONG, "No usage was read.")
    counted = reply.usage.input_tokens and reply.usage.output_tokens and reply.usage.usd is not None
    require(counted, Outcome.WRONG, f"The usage is incomplete: {reply.usage}.")
    _require_in(answer, "ready")


async def doctor_probe(trial: Trial, name: str) -> str | None:
    """One probe of `tierline doctor`, with its failure sorted by whose fault it is."""
    if trial.findings is None:
        probes = ModelProber(CappedModel(trial.model(), trial), thinking=PROBE_THINKING)
        trial.findings = probes.run(starting=lambda probe: trial.start_check())
    while (finding := await anext(trial.findings)).probe != name:
        pass
    require(finding.status != "not_run", Outcome.NOT_RUN, finding.detail)
    if trial.last_error:
        raise trial.failure(trial.last_error)
    require(finding.status != "failed", Outcome.MODEL, finding.detail)
    # Doctor only warns of these, since an agent can do without them.
    require(trial.replies[-1].stop != "length" or trial.replies[-1].text.strip(), Outcome.MODEL, finding.detail)
    if name == "parallel calls":
        require(len(trial.replies[0].tool_calls) > 1, Outcome.MODEL, finding.detail)
    return finding.detail if finding.status == "warning" else None


class Locker(BaseModel):
    number: int = Field(ge=1)
    code: str = Field(min_length=1)


class LockerReport(BaseModel):
    lockers: list[Locker] = Field(description="Those that were looked up.")
    note: str | None = None


async def typed_output_after_a_call(trial: Trial) -> None:
    lockers = Lockers()
    goal = "Look up the code of locker 7 with the tool, and report it."
    report = await trial.ask(goal, tools=[lockers.tool], output=LockerReport)
    require(report.lockers == [Locker(number=7, code=lockers.code)], Outcome.MODEL, f"It reported {report!r:.100}.")


async def nullable_fields(trial: Trial) -> None:
    fields: dict[str, Any] = {f"line_{number}": (str | None, ...) for number in range(1, NULLABLE_FIELDS + 1)}
    code = _new_code()
    goal = f'Fill in the form. Set line_18 to "{code}", and every other line to null.'
    form = await trial.ask(goal, output=create_model("Form", **fields))
    filled = form.model_dump(exclude_none=True)
    require(filled == {"line_18": code}, Outcome.MODEL, f"It filled in {filled!r:.100}.")


async def odd_property_names(trial: Trial) -> None:
    """Such names come with tools that are made from OpenAPI and MCP."""
    code = _new_code()
    received = []
    wanted = {"filter[status]": "open", "$top": 3, "parcel größe": "XL"}
    types = {name: {"type": "integer" if isinstance(value, int) else "string"} for name, value in wanted.items()}
    spec = ToolSpec("find_parcels", "Find parcels.", {"type": "object", "properties": types, "required": list(wanted)})

    def bind(arguments: dict[str, Any]) -> BoundCall:
        async def run(ctx: Context) -> str:
            received.append(arguments)
            return f"The parcel's number is {code}."

        return BoundCall(arguments, run)

    goal = 'Find parcels with the status "open", the top 3, and the size "XL". Tell me the number that you get.'
    answer = await trial.ask(goal, tools=[Tool(spec, bind, effect="read")])
    require(wanted in received, Outcome.MODEL, f"The tool received {received or 'no call'}. {_said(answer)}")
    _require_in(answer, code)


async def oversized_image(trial: Trial) -> None:
    colours = random.sample(COLOURS, 2)
    goal = "Name the colour of the left half of this image, and then that of the right half. Use two words in all."
    try:
        answer = await trial.ask(goal, files=[two_colour_image(*colours, OVERSIZED)])
    except CheckError as oversized:
        if not _may_lack_files(trial, oversized):
            raise
        try:
            await trial.ask(goal, files=[two_colour_image(*colours, 256)])
        except CheckError as small:
            require(not _may_lack_files(trial, small), Outcome.UNSUPPORTED, f"A small image is refused too: {small}")
            raise
        raise oversized from None
    require(
        re.findall("|".join(COLOURS), answer.lower()) == colours, Outcome.MODEL, f"It is {colours}. {_said(answer)}"
    )


async def pdf(trial: Trial) -> None:
    code = _new_code()
    try:
        answer = await trial.ask("What is the code in this PDF?", files=[one_line_pdf(f"The code is {code}.")])
    except CheckError as error:
        require(not _may_lack_files(trial, error), Outcome.UNSUPPORTED, f"The model may not take PDFs: {error}")
        raise
    _require_in(answer, code)


async def thinking_through_a_call(trial: Trial) -> None:
    lockers = Lockers()
    answer = await trial.ask(RIDDLE, trial.model(reasoning="high"), tools=[lockers.tool])
    _require_in(answer, lockers.code)
    asking = [reply for reply in trial.replies if reply.tool_calls][-1]
    _require_thinking(trial, asking)
    # A provider accepts a history without the thinking, so only the request shows that it went back.
    sent = list(_strings(json.loads(trial.last_request())))
    signature = max(_strings([part.fields for part in asking.parts]), key=len, default="")
    kept = [text for text in (signature, asking.reasoning.strip()) if len(text) > 20]
    if not any(text in string for text in kept for string in sent):
        outcome = Outcome.WRONG if trial.is_major_model and len(signature) > 20 else Outcome.UNSUPPORTED
        raise CheckError(outcome, "The thinking was not sent back with the result of the call.")


async def resumed(trial: Trial, more_tools: Sequence[Any] = (), instructions: str = "", thinks: bool = True) -> None:
    """A call waits for approval. A new agent, which may differ, takes the run up from the journal's file."""
    lockers = Lockers()
    settings = {"reasoning": "high"} if thinks else {}
    shared = {"policy": Policy(ask=["locker_code"]), "store": Path(tempfile.mkdtemp(dir=trial.scratch), "journal.db")}
    first = trial.agent(trial.model(**settings), tools=[lockers.tool], instructions="Be brief.", **shared)
    result = await first.run(RIDDLE, session="lockers")
    if result.status != "waiting":
        raise CheckError(Outcome.MODEL, f"The model made no call. {_said(trial.output(result))}")
    if thinks:
        _require_thinking(trial, trial.replies[-1])
    tools = [lockers.tool, *more_tools]
    second = trial.agent(trial.model(**settings), tools=tools, instructions=instructions or "Be brief.", **shared)
    session = second.session("lockers")
    while result.status == "waiting":
        for question in result.questions:
            await session.answer(question.id, approve=True)
        result = await session.resume()
    _require_in(trial.output(result), lockers.code)


async def setting(trial: Trial, **settings: Any) -> None:
    """A reply does not show these settings, so this checks only that the provider takes them."""
    _require_in(await trial.ask(READY, trial.model(**settings)), "ready")
    warnings = " ".join(trial.replies[0].warnings)
    require(not warnings, Outcome.UNSUPPORTED, warnings)


async def stop_sequence(trial: Trial) -> None:
    answer = await trial.ask("Count from 1 to 30, with commas between the numbers.", trial.model(stop=["17"]))
    _require_obeyed(trial, "16" in answer and "18" not in answer, f"It was to stop at 17. {_said(answer)}")


async def forced_tool(trial: Trial, choice: str) -> None:
    """The goal needs no tool, so only the setting can bring a call about."""
    await trial.ask(READY, trial.model(tool_choice=choice), tools=[Lockers().tool, opening_hours])
    called = [made.name for made in trial.replies[0].tool_calls]
    _require_obeyed(trial, called and choice in ("required", *called), f"The first reply called {called or 'nothing'}.")


async def forbidden_tool(trial: Trial) -> None:
    lockers = Lockers()
    goal = "What is the code of locker 7? Look it up with the tool. If you cannot, say so."
    await trial.ask(goal, trial.model(tool_choice="none"), tools=[lockers.tool])
    _require_obeyed(trial, not lockers.calls, "The model called the tool.")


async def cache_read(trial: Trial) -> None:
    """The sessions share only their instructions, which no earlier run of this check had."""
    rules = (
        f"Keep the {COLOURS[number % len(COLOURS)]} door shut at all times." for number in range(CACHED_TOKENS // 9)
    )
    instructions = f"House rules, edition {_new_code()}. {' '.join(rules)}"
    await trial.ask(READY, instructions=instructions)
    for reader in range(CACHE_READERS):
        await asyncio.sleep(reader)
        await trial.ask(f"Guest {reader} is here. {READY}", instructions=instructions)
        if trial.replies[-1].usage.cache_read_tokens > CACHED_TOKENS / 4:
            return
    # Other providers promise no hit, or do not report one.
    promised = re.search(r"claude|gpt-(?!oss)", trial.name)
    reason = f"None of {CACHE_READERS} later sessions read the first one's instructions from the cache."
    raise CheckError(Outcome.WRONG if promised else Outcome.UNSUPPORTED, reason)


async def bad_key(trial: Trial) -> None:
    result = await trial.agent(trial.model(api_key="tierline-live-wrong-key", retries=0)).run(READY)
    require(result.status != "completed", Outcome.UNSUPPORTED, "The server takes any key.")
    if result.cause == "usd":
        raise trial.over_cap()
    require(result.cause == "auth", Outcome.WRONG, f"It was sorted as {result.cause}: {result.error}")


async def web_search(trial: Trial) -> None:
    goal = "Search the web once for the latest release of Python. Answer in one sentence, and cite your source."
    await trial.ask(goal, trial.model(server_tools=["web_search"]))
    searches = [made for reply in trial.replies for made in reply.server_tool_calls if made.name == "web_search"]
    _require_obeyed(trial, searches, "The model did not search.")
    cited = [citation for reply in trial.replies for citation in reply.citations if citation.url.startswith("http")]
    require(cited, Outcome.MODEL, "The reply cites no page.")
    require(any(reply.usage.web_searches for reply in trial.replies), Outcome.WRONG, "The search's fee is not counted.")


async def coding_task(trial: Trial) -> None:
    site = coding.make_site(Path(tempfile.mkdtemp(dir=trial.scratch)))
    if problem := coding.sandbox_problem(site):
        raise CheckError(Outcome.ERROR, problem)
    model = trial.model(**{name: value for name, value in coding.SETTINGS.items() if name not in trial.target.options})
    attempt = await coding.fix_page(model, site, trial.budget(coding.STEPS))
    answer = trial.output(attempt.result)
    require(attempt.fixed, Outcome.MODEL, f"The tests still fail. {_said(answer)}")
    require(not attempt.unread_lines, Outcome.MODEL, f"It did not read {attempt.unread_lines:,} lines of the file.")
    require(attempt.compactions, Outcome.MODEL, "It did not page through the file, so nothing had to be compacted.")


def _new_code() -> str:
    return str(random.randrange(100_000, 1_000_000))


def _said(answer: str) -> str:
    return f'It said: "{" ".join(answer.split()):.80}"'


def _require_in(answer: str, expected: str) -> None:
    found = expected in re.sub(r"[\s,]", "", answer.lower())
    require(found, Outcome.MODEL, f"The answer lacks {expected!r}. {_said(answer)}")


def _require_obeyed(trial: Trial, obeyed: object, reason: str) -> None:
    """Tierline warns when it leaves out a setting that the model lacks."""
    warnings = " ".join(trial.replies[0].warnings)
    require(obeyed, Outcome.UNSUPPORTED if warnings else Outcome.MODEL, warnings or reason)


def _require_thinking(trial: Trial, reply: Reply) -> None:
    thought = reply.reasoning or reply.usage.reasoning_tokens or any(part.kind == "opaque" for part in reply.parts)
    outcome = Outcome.MODEL if trial.is_major_model and not reply.warnings else Outcome.UNSUPPORTED
    require(thought, outcome, " ".join(["The model did not think before its call.", *reply.warnings]))


def _may_lack_files(trial: Trial, error: CheckError) -> bool:
    """llama.cpp answers 500 to a file that its model cannot read."""
    refused = error.outcome is Outcome.REFUSED or (trial.last_error is not None and trial.last_error.status == 500)
    return refused and not trial.is_major_model


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


WEB_SEARCH = "web search"
# The dearest come last, so that a low cap leaves out the fewest.
CHECKS: dict[str, Check] = {
    "text, usage and price": text_usage_and_price,
    **{
        name: partial(doctor_probe, name=name)
        for name in ("streaming", "tool call", "parallel calls", "structured output")
    },
    "typed output after a call": typed_output_after_a_call,
    "nullable fields": nullable_fields,
    "odd property names": odd_property_names,
    "oversized image": oversized_image,
    "PDF": pdf,
    "resume from the journal": partial(resumed, thinks=False),
    "thinking through a call": thinking_through_a_call,
    "thinking, changed tools": partial(resumed, more_tools=[opening_hours]),
    "thinking, changed instructions": partial(resumed, instructions="Answer in a whole sentence."),
    **{f"reasoning={level}": partial(setting, reasoning=level) for level in (*get_args(ReasoningEffort), 1024)},
    "temperature": partial(setting, temperature=0.2),
    "top_p": partial(setting, top_p=0.9),
    "stop": stop_sequence,
    "tool_choice=required": partial(forced_tool, choice="required"),
    "tool_choice=NAME": partial(forced_tool, choice="opening_hours"),
    "tool_choice=none": forbidden_tool,
    "bad key": bad_key,
    "cache read by a second session": cache_read,
    "coding task": coding_task,
    WEB_SEARCH: web_search,
}
