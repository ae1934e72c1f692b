import asyncio
import signal

import pytest

from tests.support.flowgram.documents import code, document, end, ref, start, use
from tierline import Policy, ToolError
from tierline.foundation.javascript import run_javascript, runner

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("function main( {", "SyntaxError"),
        ("const other = 1", "It has no function main"),
        ("async function main() { await 1; throw new RangeError('too far') }", "RangeError: too far"),
        ("const main = () => main() + 1", "(?i)stack"),
        ("function main() { const all = []; for (;;) all.push(new Uint8Array(1e7)) }", "out of memory"),
        ("const main = () => new Promise(() => {})", "a promise that nothing can settle"),
        ("const main = () => 'x'.repeat(11e6)", "more than 10,000,000 characters"),
        ("function main() { let a = []; for (let n = 0; n < 1e5; n++) a = [a]; return a }", "(?i)stack|nested"),
        ("const main = () => import('os')", "could not load module"),
    ],
)
async def test_a_script_that_fails_or_takes_too_much_says_why(source, error):
    with pytest.raises(ToolError, match=error):
        await run_javascript(source, {})


async def test_a_script_that_never_ends_is_stopped_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(runner, "CPU_SECONDS", 1)
    endless = asyncio.create_task(run_javascript("const main = () => /(a+)+b/.test('a'.repeat(99))", {}))
    assert (await run_javascript("const main = () => 7 // Done.", {}), endless.done()) == (7, False)
    with pytest.raises(ToolError, match="limit of 1 seconds"):
        await endless


async def test_a_script_that_is_cancelled_leaves_no_process(monkeypatch):
    started, create = asyncio.Queue(), asyncio.create_subprocess_exec

    async def noting(*words, **options):
        started.put_nowait(process := await create(*words, **options))
        return process

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noting)
    endless = asyncio.create_task(run_javascript("function main() { for (;;); }", {}))
    process = await started.get()
    endless.cancel()
    await asyncio.wait([endless])
    assert process.returncode == -signal.SIGKILL


async def test_a_script_has_nothing_of_the_host_and_its_parameters_stay_data():
    names = ["require", "process", "fetch", "std", "os", "print", "setTimeout", "XMLHttpRequest"]
    source = "const main = ({params}) => [params.names.filter(name => name in globalThis), params.text]"
    text = '`${1}` "); throw 1; // \u2028 \0 好 😀' * 1000
    assert await run_javascript(source, {"names": names, "text": text}) == [[], text]


async def test_a_scripts_result_is_recorded_and_not_worked_out_again(run, shop):
    buy = use("buy", "order", sku=ref("c.result"), units=1)
    drawn = document([start(), code("c", "String(Math.random())"), buy, end(sku=ref("c.result"))])
    session, result = await run(drawn, tools=[shop.order], policy=Policy(ask=["order"]))
    await session.answer(result.questions[0].id, approve=True)
    assert (await session.resume()).output == {"sku": result.questions[0].arguments["sku"]}
