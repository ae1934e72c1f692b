import io
import logging
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierline
from tierline import Agent, Plugin
from tierline.foundation.text.escaping import escape_controls, escape_json, unescape_json
from tierline.foundation.text.log_filter import LOGGERS, escape_record
from tierline.testing import Scripted, call

FORGED = "A\x1b[2J\x9b\u202e\r\u2028\nERROR forged"
ESCAPED = r"A\x1b[2J\x9b\u202e\r\u2028"


@pytest.fixture
def lines(caplog):
    """Gives what an application's own handler, on the root logger, has written."""
    caplog.set_level(logging.INFO, "tierline")
    handler = logging.StreamHandler(stream := io.StringIO())
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logging.root.addHandler(handler)
    yield lambda: stream.getvalue().splitlines()
    logging.root.removeHandler(handler)


@given(st.lists(st.sampled_from(["\\", "u009b", "u202e", '"', "ü", "\x1b", "\x7f", "\x9b", "\u202e", "\u2069"])))
def test_escaped_json_is_the_same_value_and_gives_back_the_same_bytes(pieces):
    document = msgspec.json.encode("".join(pieces))

    escaped = escape_json(document)

    assert escape_controls(escaped.decode()) == escaped.decode()
    assert (msgspec.json.decode(escaped), unescape_json(escaped)) == ("".join(pieces), document)


@pytest.mark.parametrize("name", LOGGERS)
def test_a_message_stays_on_one_line_with_no_control_code(lines, name):
    logging.getLogger(name).warning("It said %s", FORGED)
    logging.getLogger(name).warning(f"100% {FORGED}")

    assert lines() == [rf"WARNING It said {ESCAPED}\nERROR forged", rf"WARNING 100% {ESCAPED}\nERROR forged"]


async def test_a_tools_traceback_keeps_its_lines_behind_a_margin(lines):
    def stock(sku: str) -> int:
        raise ValueError(sku)

    await Agent(Scripted(call("stock", sku=FORGED), "No."), tools=[stock], store=":memory:").run("Count")

    assert all(line.startswith(("INFO ", "  | ")) and line.isprintable() for line in lines())
    assert {"  | Traceback (most recent call last):", f"  | ValueError: {ESCAPED}", "  | ERROR forged"} <= {*lines()}


async def test_a_plugins_error_cannot_forge_a_record(lines):
    class Failing(Plugin):
        def on_event(self, *_):
            raise ValueError(FORGED)

    await Agent(Scripted("Done."), plugins=[Failing()], store=":memory:").run("Go")

    assert any(ESCAPED in line for line in lines())
    assert all(line.startswith(("INFO ", "WARNING ")) and line.isprintable() for line in lines())


def test_an_attached_exception_is_escaped_once_however_often_it_is_filtered(lines):
    logging.root.handlers[-1].addFilter(escape_record)

    logging.getLogger("tierline").error("Failed:\n%s", "so", exc_info=ValueError(FORGED))

    assert lines() == ["ERROR Failed:", "  | so", f"ValueError: {ESCAPED}", "  | ERROR forged"]


def test_a_plain_record_keeps_its_template(caplog):
    logging.getLogger("tierline").warning("%d of %s", 3, "Zürich")

    assert [(record.msg, record.args) for record in caplog.records] == [("%d of %s", (3, "Zürich"))]


def test_every_logger_of_the_package_has_the_filter():
    source = "".join(path.read_text() for path in Path(tierline.__file__).parent.rglob("*.py"))

    assert set(re.findall(r'getLogger\("?(tierline[\w.]*|__name__)', source)) <= set(LOGGERS)


@pytest.mark.slow
def test_the_command_escapes_what_a_library_logs():
    log = f"atexit.register(logging.getLogger('library').error, {FORGED!r})"
    code = f"import atexit, logging; from tierline.channels.cli import main; {log}; main()"

    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)

    assert done.stderr == f"{ESCAPED}\\nERROR forged\n"
