"""Runs the support desk's own tests, and then real servers: the commands of its README, a deploy and `kill -9`."""

import re
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

from examples.support_desk.test_desk import *  # noqa: F403
from examples.support_desk.test_desk import LAMP, WARDROBE, pay, script, wait_for_result, write
from tierline.testing import StrictProvider

ROOT = Path(__file__).parents[2]
DESK = Path("examples/support_desk")
README = (ROOT / DESK / "README.md").read_text()
COMMANDS = re.findall(r"^```sh\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
pytestmark = pytest.mark.slow

WITHOUT_RENAMED = (', renamed={"hold": "reserve"}', "")
OLD_KEY = ('ctx.call("reserve"', 'ctx.call("hold"')
END_OF_REFUND = "refunded=amount, refund_key=ctx.idempotency_key))\n"
HANG_AFTER_REFUND = (
    END_OF_REFUND,
    f"{END_OF_REFUND}    import os, time; os.write(2, b'Refunded\\n'); time.sleep(600)\n",
)

# A payment provider makes one refund for each key, so that is what counts as one here.
RECORD_CHANGES = """
    CREATE TABLE changes (what, item);
    CREATE TRIGGER stock AFTER UPDATE OF stock ON products BEGIN
        INSERT INTO changes VALUES (iif(new.stock < old.stock, 'reserve', 'release'), new.item);
    END;
    CREATE TRIGGER payment AFTER UPDATE OF paid ON orders BEGIN
        INSERT INTO changes VALUES ('payment', new.item);
    END;
    CREATE TRIGGER refund AFTER UPDATE OF refunded ON orders WHEN new.refund_key IS NOT old.refund_key BEGIN
        INSERT INTO changes VALUES ('refund', new.item);
    END;
"""


@pytest.fixture
def model_server(monkeypatch):
    with StrictProvider(script) as server:
        monkeypatch.setenv("TIERLINE_MODEL", "openai-chat:gpt-4.1")
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        yield server


def copy_of_desk(root, *edits):
    shutil.copytree(ROOT / DESK, root / DESK, ignore=shutil.ignore_patterns("__pycache__"))
    (root / "examples/__init__.py").touch()  # So that no other `examples` on the path is taken for it.
    orders = root / DESK / "orders.py"
    for old, new in edits:
        assert orders.read_text().count(old) == 1
        orders.write_text(orders.read_text().replace(old, new))
    return root


@contextmanager
def serving(root, data):
    """The desk whose code is in `root`, as a client and the server's log. It ends by SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = [sys.executable, "-m", "examples.support_desk", "--port", str(port), "--data", data]
    with subprocess.Popen(start, cwd=root, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Uvicorn running on http://127.0.0.1" in line for line in server.stderr)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client:
                yield client, server.stderr
        finally:
            server.kill()


def check(root, data):
    """The README's command, on the code in `root`."""
    (command,) = (block for block in COMMANDS if "tierline check" in block)
    arguments = [word.replace("build/support-desk", str(data)) for word in command.split()[1:]]
    return subprocess.run(
        [Path(sys.executable).with_name("tierline"), *arguments], cwd=root, capture_output=True, text=True
    )


def changes(data, item):
    with closing(sqlite3.connect(data / "desk.db")) as db:
        return [what for (what,) in db.execute("SELECT what FROM changes WHERE item = ? ORDER BY rowid", [item])]


def test_the_commands_of_the_readme_work(tmp_path, model_server):
    commands = "".join(block for block in COMMANDS if "desk north" in block)

    with serving(ROOT, tmp_path) as (client, _):
        commands = commands.replace(":8000", f":{client.base_url.port}")
        printed = subprocess.check_output(["sh", "-ec", commands], text=True, cwd=tmp_path)

    statuses = re.findall(r'"status":"(\w+)"', printed)
    assert statuses[:4] == ["completed", "waiting", "waiting", "completed"]
    assert statuses[4:] == ["delivered", "repeat", "completed", "delivered", "completed"]
    assert "You have no session" in printed
    assert '{"role":"user","content":"Please refund the 250 that I paid for order 1."}' in printed
    assert re.findall(r'"delivery":"([^"]+)","refunded":([^}]+)', printed.splitlines()[-1]) == [
        ("delivered", '"250.00"'),
        ("due on Friday", "null"),
        ("shipped", "null"),
        ("cancelled", '"900.00"'),
    ]


def test_an_order_outlives_a_deploy_and_is_undone_once_across_a_kill(tmp_path, model_server):
    data = tmp_path / "data"
    with serving(copy_of_desk(tmp_path / "version1", OLD_KEY, WITHOUT_RENAMED), data) as (client, _):
        with closing(sqlite3.connect(data / "desk.db")) as db:
            db.executescript(RECORD_CHANGES)
        ticket, *_, result = write(client, "north-customer", WARDROBE)
    assert (result["status"], changes(data, "wardrobe")) == ("waiting", ["reserve"])

    careless = check(copy_of_desk(tmp_path / "careless", WITHOUT_RENAMED), data)
    assert careless.returncode == 1, careless.stderr
    assert ticket in careless.stdout
    assert 'renamed={"hold":"reserve"}' in careless.stdout
    mended = check(ROOT, data)
    assert mended.returncode == 0, mended.stdout + mended.stderr

    with serving(copy_of_desk(tmp_path / "version2", HANG_AFTER_REFUND), data) as (client, log):
        assert pay(client, 4, 40) == {"status": "kept"}
        *_, paid_early = write(client, "north-customer", LAMP)
        assert paid_early["reply"]["message"] == "Order 4 is paid and shipped."
        assert [pay(client, 3, 900), pay(client, 3, 900)] == [{"status": "delivered"}, {"status": "repeat"}]
        assert "Refunded\n" in log
    assert changes(data, "wardrobe") == ["reserve", "payment", "refund"]

    with serving(ROOT, data) as (client, _):
        assert wait_for_result(client, "north-customer", ticket)["status"] == "completed"
    assert changes(data, "wardrobe") == ["reserve", "payment", "refund", "release"]
    assert changes(data, "lamp") == ["reserve", "payment"]
    told = model_server.requests[-1]["messages"][-1]["content"]
    assert re.search(
        r"The carrier refused order 3.*were undone: record_payment.*refund_payment.*release_stock", told, re.DOTALL
    ), told
