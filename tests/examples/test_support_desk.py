"""Runs the support desk's own tests, and the commands of its README against the real server."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples.support_desk.test_desk import *  # noqa: F403
from examples.support_desk.test_desk import script
from tierline.testing import StrictProvider

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_commands_of_the_readme_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    blocks = re.findall(
        r"^```sh\n(.*?)^```", (ROOT / "examples/support_desk/README.md").read_text(), re.DOTALL | re.MULTILINE
    )
    commands = "".join(block for block in blocks if "desk north" in block).replace(":8000", f":{port}")
    start = [sys.executable, "-m", "examples.support_desk", "--port", str(port), "--data", tmp_path]

    with StrictProvider(script) as provider:
        model = {"TIERLINE_MODEL": "openai-chat:gpt-4.1", "OPENAI_BASE_URL": provider.base_url, "OPENAI_API_KEY": "key"}
        with subprocess.Popen(start, cwd=ROOT, env=os.environ | model, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert any("Uvicorn running on http://127.0.0.1" in line for line in server.stderr)
                printed = subprocess.check_output(["sh", "-ec", commands], text=True, cwd=tmp_path)
            finally:
                server.terminate()
                server.communicate()

    assert re.findall(r'"status":"(\w+)"', printed) == ["completed", "waiting", "completed"]
    assert "You have no session" in printed
    assert '{"role":"user","content":"Please refund the 250 that I paid for order 1."}' in printed
