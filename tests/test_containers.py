"""The Dockerfile and compose.yaml, as far as they can be checked without Docker."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tierline.channels.cli import cli

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
# An editor's protocol, the embedded model and a chat bot are of no use to `serve` or `worker` in a fleet.
LEFT_OUT = {"acp", "local", "telegram"}


def instructions(name):
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{name} ")]


def run_instruction(program):
    (words,) = (words for words in instructions("RUN") if words[0] == program)
    return words


def test_the_image_has_the_programs_that_a_workspace_needs():
    assert {"git", "bubblewrap"} <= set(run_instruction("apt-get"))


def test_the_image_has_every_extra_that_a_hosted_agent_can_use():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

    installed = re.fullmatch(r"/source\[(.*)\]", run_instruction("pip")[-1])[1]

    assert set(installed.split(",")) == extras.keys() - LEFT_OUT - {"all"}


@pytest.mark.slow
def test_pip_accepts_the_images_command_with_only_the_files_that_are_copied(tmp_path):
    ignored = (ROOT / ".dockerignore").read_text().split()
    (tmp_path / "source").mkdir()
    for *names, target in instructions("COPY"):
        for name in names:
            assert f"!{name}" in ignored
            copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, f"{tmp_path}{target}")
    words = [word.replace("/source", f"{tmp_path}/source") for word in run_instruction("pip")]
    offline = ["--dry-run", "--no-index", "--no-build-isolation"]  # This environment has the locked packages.

    pip = subprocess.run([sys.executable, "-m", *words, *offline], capture_output=True, text=True)

    assert (pip.returncode, "Would install tierline-" in pip.stdout) == (0, True), pip.stderr


@pytest.mark.parametrize("service", ["serve", "worker"])
def test_a_services_command_line_is_accepted(service):
    name, *words = SERVICES[service]["command"]

    with cli.commands[name].make_context(name, words) as context:
        assert context.params["agents"] == ("${AGENT:?MODULE:NAME}",)
