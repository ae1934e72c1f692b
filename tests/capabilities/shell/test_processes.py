import asyncio
import signal
import subprocess
import sys
import tracemalloc
from contextlib import aclosing
from pathlib import Path

import pytest

from tests.support.shell_commands import agent_for, alive, eventually, finished, run, shell_in, sleeper
from tests.support.shop import until
from tierline.capabilities.shell import ProcessInfo, process, toolset
from tierline.capabilities.shell.process import ProcessOutputBuffer
from tierline.testing import call

pytestmark = pytest.mark.slow
either = pytest.mark.parametrize("sandbox", ["workspace-write", "off"])


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(toolset, "SETTLE", 0.05)
    monkeypatch.setattr(process, "GRACE", 0.3)


@either
async def test_a_command_gives_both_streams_and_its_exit_code(root, sandbox):
    commands = ["pwd; echo oops >&2; exit 3", "printf 'caf\\xe9\\0\\033[31m!'", "kill -9 $$", "-x 2>/dev/null"]
    assert await run(shell_in(root, sandbox=sandbox), *commands) == [
        f"{root}\noops\n[exit code 3]",
        "caf\ufffd\ufffd!\n[exit code 0]",
        "[exit code 137]",
        "[exit code 127]",
    ]


@either
async def test_nothing_waits_for_input_a_terminal_or_an_editor(root, sandbox):
    command = (
        "cat; read x; echo $?; (: </dev/tty) 2>/dev/null || echo no terminal; git var GIT_EDITOR; git var GIT_PAGER"
    )
    assert await run(shell_in(root, sandbox=sandbox), command) == ["1\nno terminal\nfalse\ncat\n[exit code 0]"]


@either
async def test_children_that_hold_the_pipe_neither_hang_the_call_nor_outlast_it(root, sandbox):
    nap = sleeper()
    assert await run(shell_in(root, sandbox=sandbox), f"{nap} & setsid {nap} & echo left") == ["left\n[exit code 0]"]
    eventually(lambda: not alive(nap))


@either
async def test_a_timeout_ends_the_whole_group_and_is_a_known_result(root, sandbox):
    nap = sleeper()
    stubborn = call("shell", command=f"trap '' TERM; echo begun; timeout 99 {nap} | {nap}", timeout=0.7)

    first, second = await run(shell_in(root, sandbox=sandbox), stubborn, "true")

    assert first.startswith("begun\n[stopped after 0.7 seconds.")
    assert second == "[exit code 0]"  # It did not have to be approved.
    eventually(lambda: not alive(nap))


@pytest.mark.parametrize(("sandbox", "leave"), [("workspace-write", False), ("off", True)])
async def test_output_streams_and_a_cancel_keeps_it(root, sandbox, leave):
    nap = sleeper()
    agent = agent_for(shell_in(root, sandbox=sandbox), f"echo begun; {nap}; touch late", "echo next")
    async with aclosing(agent.stream("Go", session="s")) as events:
        async for event in events:
            if event.type == "tool.progress":
                assert event.text == "begun\n"
                if leave:
                    break
                await agent.session("s").cancel()

    assert (await agent.session("s").result()).status == "cancelled"
    assert (await agent.run("Go on", session="s")).status == "completed"
    assert [(event.outcome, event.value) for event in await finished(agent)] == [
        ("cancelled", "begun\n[cancelled, and stopped part-way]"),
        ("ok", "next\n[exit code 0]"),
    ]
    eventually(lambda: not alive(nap))
    assert not (root / "late").exists()


async def test_a_flood_of_output_keeps_its_ends_in_bounded_memory(root):
    shell = shell_in(root)
    await run(shell, "true")
    tracemalloc.start()
    try:
        (text,) = await run(shell, "echo first; yes | head -c 50000000; echo last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert text.startswith("first\ny\n")
    assert text.endswith("y\nlast\n[exit code 0]")
    assert ("bytes left out]" in text, len(text) < 30_000, peak < 5_000_000) == (True, True, True)


def test_output_is_cut_between_lines_and_never_inside_a_character():
    output = ProcessOutputBuffer(6, 8)
    output.add(b"one\ntwo\nthree\nfour\nfive\n")
    assert output.take() == "one\n[15 bytes left out]\nfive\n"
    output.add("é".encode()[:1])
    assert output.take() == ""
    output.add("é".encode()[1:] + b"\nhalf")
    assert (output.take(whole_lines=True), output.take()) == ("é\n", "half")


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (call("shell", command=" "), "cannot be empty"),
        (call("shell", command="a\0"), "NUL"),
        (call("shell", command="é" * 50_001), "Put it in a file"),
        (call("shell", command="ls", timeout=120_000), "in seconds"),
        (call("process_output", id=1, wait=-1), "in seconds"),
        (call("process_stop", id=7), "no background process 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_call_says_what_to_do(root, bad, says):
    assert says in (await run(shell_in(root, sandbox="off"), bad))[0]


@either
def test_a_background_process_outlasts_its_run_and_its_loop_and_takes_input(root, sandbox):
    shell, command = shell_in(root, sandbox=sandbox), "while read x; do echo got $x; done; exit 4"

    assert asyncio.run(run(shell, call("shell", command=command, background=True))) == ["Started process 1.\n[running]"]
    assert (shell.processes("s"), shell.processes("other")) == ([ProcessInfo(1, command, True, None)], [])
    send, read = call("process_input", id=1, text="a\nb\n", close=True), call("process_output", id=1, wait=30)
    sent, rest, listed, again = asyncio.run(run(shell, send, read, call("process_output"), send))

    assert [line for line in f"{sent}\n{rest}".splitlines() if line.startswith("got")] == ["got a", "got b"]
    assert listed == f"1: {command} [exit code 4]"
    assert again.startswith("Process 1 takes no more input.")
    assert "no background process 1" in asyncio.run(run(shell, read, session="other"))[0]


@either
async def test_a_stopped_process_may_tidy_up_first(root, sandbox, monkeypatch):
    monkeypatch.setattr(process, "GRACE", 30)
    shell, nap = shell_in(root, sandbox=sandbox), sleeper()
    await run(shell, call("shell", command=f"trap 'echo tidied; exit' TERM; {nap} & wait", background=True))
    eventually(lambda: alive(nap))

    (text,) = await run(shell, call("process_stop", id=1))

    assert (text.splitlines()[0], shell.processes("s")[0].running, alive(nap)) == ("tidied", False, False)


async def test_a_background_command_that_ends_in_an_ampersand_keeps_running(root):
    shell, nap = shell_in(root), sleeper()
    start, wait = call("shell", command=f"{nap} &", background=True), call("process_output", id=1, wait=0.5)

    assert (await run(shell, start, wait))[1] == "[running]"
    await shell.stop("s", 1)
    eventually(lambda: not alive(nap))


async def test_input_that_is_not_read_does_not_hang_and_processes_are_limited(root, monkeypatch):
    monkeypatch.setattr(toolset, "MAX_RUNNING", 1)
    start = call("shell", command=sleeper(), background=True)
    floods = [call("process_input", id=1, text=letter * 100_000) for letter in "abcdefghijkl"]  # No pipe holds so much.
    _, second, *_, sent, _ = await run(shell_in(root), start, start, floods, call("process_stop", id=1))
    assert ("is the limit" in second, sent.partition(" bytes")[0]) == (True, "It took only the first 0")


SCRIPT = """
import sys
from pathlib import Path
from tests.support.shell_commands import agent_for, call, shell_in

root, sandbox, nap = sys.argv[1:]
start = call("shell", command=f"setsid {nap} & {nap}", background=True)
print(agent_for(shell_in(Path(root), sandbox=sandbox), start).run_sync("Go").status, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("sandbox", "killed"), [("workspace-write", False), ("workspace-write", True), ("off", True)])
def test_no_process_is_left_when_the_program_exits_or_is_killed(root, tmp_path, monkeypatch, sandbox, killed):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-W", "error", "-c", SCRIPT, root, sandbox, nap := sleeper()]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes) as program:
        assert program.stdout.readline() == "completed\n"
        eventually(lambda: alive(nap))
        if killed:
            program.kill()
        assert (*program.communicate(), program.returncode) == ("", "", -signal.SIGKILL if killed else 0)
    eventually(lambda: not alive(nap))
    assert killed or not list(scratch.iterdir())


async def test_input_to_a_process_that_has_closed_its_end_is_a_plain_failure(root):
    shell = shell_in(root, sandbox="off")
    await run(shell, call("shell", command="exec 0<&-; touch closed; sleep 600", background=True))
    await until((root / "closed").exists)

    (refusal,) = await run(shell, call("process_input", id=1, text="a\n"))
    await shell.stop("s", 1)

    assert refusal.startswith("Process 1 takes no more input.")
