"""Trials of the limits of runs, tools, scripts, memory, policy and Telegram."""

from decimal import Decimal

from tests.limits.trial import CUT, costly, cut, finished_calls, nested, told, trial, use
from tierline import Agent, Context, Policy, Rule, tool, workflow
from tierline.testing import Scripted, call


@tool(effect="read")
def length(value: object) -> int:
    return len(value)


@tool(effect="read")
def text(size: int) -> str:
    return "x" * size


@tool(effect="read")
def deep(levels: int) -> object:
    return nested(levels)


async def run(goal="Go.", **options):
    return (await Agent(Scripted("Done.")).run(goal, **options)).status


async def waiting_messages(count):
    session = Agent(Scripted(call("length", value="a")), tools=[length], policy=Policy(ask=["length"])).session()
    await session.run("Go.")
    for number in range(count):
        await session.send(f"Message {number}")


async def early_signals(count, value=True):
    session = Agent(Scripted()).session()
    for number in range(count):
        await session.signal(f"paid:{number}", value)


async def background_calls(count):
    model = Scripted([call("length", value=str(number)) for number in range(count)], "Asked.")
    result = await Agent(model, tools=[tool(length, background=True)], policy=Policy(ask=["length"])).run("Go.")
    return cut(len(result.questions), count)


async def calls_in_a_reply(count):
    finished = await finished_calls([length], [call("length", value=str(number)) for number in range(count)])
    return cut(sum(each.outcome == "ok" for each in finished), count)


async def workflows_inside(levels):
    @workflow
    async def descend(ctx: Context, left: int) -> str:
        return await ctx.call("next", descend, left=left - 1) if left else "bottom"

    return await use(descend, "descend", left=levels)


trial("runs goal", "Runs: A goal or message", 0, "the limit is", lambda n: run("x" * n), times=20)
trial("runs session id", "Runs: A session id", 0, "printable characters", lambda n: run(session="x" * n))
trial("runs files", "Runs: Files", 0, "error: .*20", lambda n: run(files=[b"%PDF-1.4"] * n))
trial("runs file bytes", "Runs: Files", 1, "error: .*32", lambda n: run(files=[b"%PDF-1.4".ljust(n)]), times=10)
trial(
    "runs history",
    "Runs: A history",
    0,
    "history may have",
    lambda n: run(history=[{"role": "user", "content": "Hi"}] * n),
)
trial(
    "runs history text",
    "Runs: A history",
    1,
    "the limit is",
    lambda n: run(history=[{"role": "user", "content": "x" * n}]),
    times=20,
)
trial("runs waiting messages", "Runs: Messages waiting", 0, "messages waiting", waiting_messages, times=1)
trial("runs calls in a reply", "Runs: Calls in one", 0, CUT, calls_in_a_reply, times=20)
trial(
    "runs signal", "Runs: A signal's", 0, "Send a reference|the limit is", lambda n: early_signals(1, "x" * n), times=20
)
trial("runs early signals", "Runs: Signals that", 0, "nothing has waited for", early_signals, times=1)
trial("runs background calls", "Runs: Background", 0, CUT, background_calls, times=2)
trial("runs depth", "Runs: Workflows", 0, "error: .*(deep|nested)", workflows_inside)
trial("tools name", "Tools: A name", 0, "at most 64", lambda n: tool(lambda: 1, name="x" * n).as_tool().name)
trial("tools result", "Tools: A call's arg", 0, "cannot be kept", lambda n: use(text, "text", size=n), times=20)
trial("tools result levels", "Tools: A call's arg", 1, "cannot be kept", lambda n: use(deep, "deep", levels=n))


def todos(count, size):
    from tierline import Todos

    return use(Todos(), "write_todos", todos=[{"text": "x" * size, "status": "done"}] * count)


def calculate(expression):
    from tierline.capabilities.builtin.calculator import calculate

    return use(calculate, "calculate", expression=expression)


trial("tools todos", "Tools: A todo", 0, "at most 100", lambda n: todos(n, 1))
trial("tools todo text", "Tools: A todo", 1, "at most 500", lambda n: todos(1, n))
trial("calculate length", "Tools: An expr", 0, "longer than", lambda n: calculate("1" + " " * (n - 3) + "+1"))
trial("calculate levels", "Tools: An expr", 1, "levels", lambda n: calculate("-" * n + "1"), times=30)
trial("calculate digits", "Tools: An expr", 2, "too large", lambda n: calculate(f"10 ** {n - 1}"), times=10**9)


async def script(code):
    from tierline import Code

    outcome = await use(Code([length, text]), "run_code", code=f"import asyncio\n{code}")
    return outcome.replace("MemoryError: the worker", "Its interpreter")  # That is the script's limit, not the host's.


def script_data(code):
    """The limit is on a sum, so each call has a mebibyte less a little for its own overhead."""
    return lambda size: script(code.format(calls=(size + (1 << 20) - 1) >> 20, each=(1 << 20) - 1000))


DATA = "arguments and results of a script's calls"
ARGUMENTS = script_data("s = 'x' * {each}\nlen(await asyncio.gather(*[length(s) for _ in range({calls})]))")
RESULTS = script_data("len(await asyncio.gather(*[text({each}) for _ in range({calls})]))")
trial("script arguments", "Strategies: The arguments", 0, DATA, ARGUMENTS, times=15)
trial("script results", "Strategies: The arguments", 0, DATA, RESULTS, times=15)
trial("script text", "Strategies: A script's text", 0, "at most", lambda n: script("#" * (n - 15)), times=20)
trial("script printing", "Strategies: A script's mem", 1, "limit", lambda n: script(f"print('x' * {n - 1})"))
trial(
    "script calls",
    "Strategies: A script's mem",
    2,
    "calls at most",
    lambda n: script(f"for _ in range({n}): await text(1)"),
)
costly(
    "script variables",
    "Strategies: A script's mem",
    0,
    lambda n: script(f"a = ['x' * 2**20 + str(i) for i in range({n // 2})]"),
)
costly("script many values", "Strategies: A script's mem", 0, lambda n: script(f"await length([0] * {n * 10_000})"))
costly("script huge result", "Strategies: A script's mem", 0, lambda n: script(f"'x' * {n * 400_000}"))


def memory(name, **arguments):
    from tierline import Memory

    return use(Memory(), name, **arguments)


async def notes(count):
    from tierline import Memory

    calls = [call("remember", text=f"Note {number}") for number in range(count)]
    return told((await finished_calls([Memory()], *(calls[at : at + 250] for at in range(0, count, 250))))[-1])


trial("memory note", "Memory: A note", 0, "the limit is", lambda n: memory("remember", text="x" * n), times=4000)
trial("memory query", "Memory: A note", 0, "longer than", lambda n: memory("recall", query="x" * n), times=4000)
trial("memory recall", "Memory: A note", 1, "from 1 to", lambda n: memory("recall", limit=n), times=10**20)
trial("memory notes", "Memory: One user", 0, "error: .*1,?000", notes, times=3)


def condition(source):
    return Rule("deny", tool="a", when=source).when


trial(
    "policy rules",
    "Policy: Rules",
    0,
    "at most",
    lambda n: bool(Policy(rules=[Rule("deny", tool=f"t{at}") for at in range(n)])),
)
trial("policy condition", "Policy: A condition", 0, "may have", lambda n: len(condition(f"a == '{'x' * (n - 7)}'")))
costly("policy condition levels", "Policy: A condition", 0, lambda n: condition("not " * (n // 4 - 1) + "a"))


def telegram_pages(content):
    from tierline.channels.chat.renderer import ChatPost
    from tierline.channels.chat.telegram.bot_api import TelegramBotAPI

    return [page.text for page in ChatPost(content).pages(TelegramBotAPI.limits)]


def telegram_card(prompt="Which?", options=()):
    from tierline import Question
    from tierline.channels.chat.questions import question_card
    from tierline.channels.chat.telegram.bot_api import TelegramBotAPI
    from tierline.orchestration.views.question_view import QuestionView

    question = Question("q1", "input", "tool", "t1", "ask_user", {}, prompt, tuple(options))
    return question_card(QuestionView(question), TelegramBotAPI.limits, 1).pages


def telegram_question(pages):
    return cut(len(telegram_card("x" * (3396 * pages - 100))), pages)


def telegram_options(count):
    return cut(len(telegram_card(options=map(str, range(count)))[-1].buttons) - 1, count)


trial("telegram message", "Telegram: A message", 0, CUT, lambda n: cut(len(telegram_pages("x" * n)[0]), n))
trial("telegram reply", "Telegram: A reply", 0, "journal has all", lambda n: telegram_pages("x" * 4096 * n)[-1])
trial("telegram question", "Telegram: A question", 0, CUT, telegram_question, times=350)
trial("telegram options", "Telegram: Option", 0, CUT, telegram_options)


async def decimal_sum(digits):
    def pay(amount: Decimal) -> str:
        return "Paid."

    policy = Policy(rules=[Rule("ask", tool="pay", when="amount + 1 < 0")])
    result = await Agent(Scripted(call("pay", amount=f"1e{digits - 1}"), "Done."), tools=[pay], policy=policy).run(
        "Go."
    )
    return "error: asked" if result.questions else result.status


trial("policy decimal digits", "Policy: Arithmetic", 0, "error: asked", decimal_sum)
