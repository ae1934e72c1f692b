import pytest

from tests.support.shell_commands import run, shell_in
from tierline.capabilities.shell import split_exit_code


async def test_the_exit_code_is_read_back_from_a_commands_result(tmp_path):
    results = await run(shell_in(tmp_path, sandbox="off"), "true", "echo '[exit code 0]'; exit 3")

    assert list(map(split_exit_code, results)) == [("", 0), ("[exit code 0]", 3)]


@pytest.mark.parametrize("result", ["", "Started process 1.\n[running]", "[exit code 1]\n[stopped after 2 seconds]"])
def test_a_result_that_ends_with_no_exit_code_stays_whole(result):
    assert split_exit_code(result) == (result, None)
