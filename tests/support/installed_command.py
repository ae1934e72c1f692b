"""The installed command, run as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pexpect

TIERLINE = str(Path(sys.executable).with_name("tierline"))


def tierline(*words, stdin="", **options):
    done = subprocess.run([TIERLINE, *map(str, words)], input=stdin, capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def at_terminal(*words):
    return pexpect.spawn(TIERLINE, list(map(str, words)), encoding="utf-8", timeout=60)


def using(server):
    return "--model", "openai-chat:strict", "--base-url", server.base_url


def journal(session, *words):
    return [json.loads(line) for line in tierline("log", session, "--json", *words).stdout.splitlines()]
