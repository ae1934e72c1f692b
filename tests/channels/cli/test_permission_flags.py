import re
import shlex

import pytest

from tests.support.installed_command import tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


def test_the_printed_commands_repeat_what_the_flags_allow(tmp_path):
    (tmp_path / "other").mkdir()
    flags = ["--allow", "shell(pytest *)", "--add-dir", "../other", "--effort", "low"]
    with StrictProvider(call("write_file", path="a.txt", content="a")) as server:
        done = tierline("run", "Write", *flags, *using(server))

    flags[3] = str(tmp_path / "other")
    assert shlex.split(re.search("To approve: (.*)", done.stderr)[1])[-6:] == flags


def test_a_folder_to_add_must_exist():
    done = tierline("run", "Write", "--add-dir", "missing")

    assert (done.returncode, "There is no folder 'missing'." in done.stderr) == (2, True)
