"""The profile for macOS cannot be run here. It is parsed, and judged by the rule that the last match decides."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline.foundation.sandboxes import seatbelt
from tierline.foundation.sandboxes.spec import SandboxSpec

HOME = Path("/Users/a")
ROOT = HOME / "shop"
USER_FOLDERS = Path("/private/var/folders/ab/cd")
SCRATCH = USER_FOLDERS / "T/tierline-x"
TOKEN = re.compile(r'\s*(?:#"(?P<regex>[^"]*)"|"(?P<string>(?:[^"\\]|\\["\\])*)"|(?P<word>[()]|[\w*-]+))')
OWN_TERMINAL = {"extension": "com.apple.sandbox.pty"}


def view(root=ROOT, scratch=SCRATCH, homes=(HOME,), network=False):
    access = {root / "a/.env": "none", root / ".git": "read", root: "write"}
    return SandboxSpec(root, access, homes, scratch, {"PATH": "/usr/bin"}, network)


def parse(profile):
    """S-expressions as lists. It fails on anything else."""
    stack = [[]]
    position = 0
    while position < len(profile):
        token = TOKEN.match(profile, position)
        position = token.end()
        if token["word"] == "(":
            stack.append([])
        elif token["word"] == ")":
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(token["word"] or token["regex"] or re.sub(r'\\(["\\])', r"\1", token["string"]))
    (expressions,) = stack
    return expressions


def matches(condition, facts):
    path = facts.get("path")
    match condition:
        case ["require-all", *conditions]:
            return all(matches(one, facts) for one in conditions)
        case ["subpath", folder]:
            return bool(path) and Path(path).is_relative_to(folder)
        case ["literal", literal]:
            return str(path) == literal
        case ["regex", pattern]:
            return bool(re.search(pattern, str(path)))
        case ["sysctl-name-prefix", prefix]:
            return facts.get("sysctl_name", "").startswith(prefix)
        case [kind, value]:
            return facts.get(kind.replace("-", "_")) == value
    raise AssertionError(condition)


def allows(view, operation, **facts):
    for verdict, *words in reversed(parse(seatbelt.build_profile(view))):
        operations = [word for word in words if isinstance(word, str)]
        conditions = [word for word in words if isinstance(word, list)]
        applies = any(one == "default" or fnmatchcase(operation, one) for one in operations)
        if applies and (not conditions or any(matches(one, facts) for one in conditions)):
            return verdict == "allow"
    raise AssertionError(operation)


def access(view, path, **facts):
    """As `ls` writes it."""
    operations = {"r": "file-read-data", "w": "file-write-data"}
    return "".join(letter for letter, one in operations.items() if allows(view, one, path=path, **facts))


@pytest.mark.parametrize("network", [False, True])
def test_a_profile_is_a_list_of_rules_that_starts_by_denying_everything(network):
    version, first, *rules = parse(seatbelt.build_profile(view(network=network)))

    assert (version, first) == (["version", "1"], ["deny", "default"])
    assert {rule[0] for rule in rules} == {"allow", "deny"}


@given(st.lists(st.sampled_from(['"', "\\", ")", "(allow default)", "\n", ";", "#", "{0}", "ü", " "]), min_size=1))
@pytest.mark.slow
def test_no_name_of_a_folder_can_be_taken_for_a_rule(pieces):
    name = "".join(pieces)

    rules = parse(seatbelt.build_profile(view(HOME / name, SCRATCH.with_name(name))))

    plain = parse(seatbelt.build_profile(view(HOME / "NAME", SCRATCH.with_name("NAME"))))
    assert rules == renamed(plain, name)


def renamed(expression, name):
    if isinstance(expression, str):
        return expression.replace("/NAME", f"/{name}")
    return [renamed(part, name) for part in expression]


def test_the_nearest_rule_decides_and_only_the_sessions_temporary_folders_are_open():
    expected = {
        "/usr/bin/git": "r",
        HOME / ".ssh/id_ed25519": "",
        ROOT / "main.py": "rw",
        ROOT / ".git/config": "r",
        ROOT / "a/.env": "",
        "/private/tmp/file": "",
        USER_FOLDERS / "T/xcrun_db": "",
        USER_FOLDERS / "T/tierline-xy/file": "",
        SCRATCH / "tmp/file": "rw",
        SCRATCH / "file": "rw",
        USER_FOLDERS / "C/tierline-x/clang": "rw",
        "/dev/null": "rw",
    }

    assert {path: access(view(), path) for path in expected} == expected


@pytest.mark.parametrize("folder", [ROOT / "a", SCRATCH, SCRATCH / "tmp"])
def test_a_folder_that_a_rule_depends_on_cannot_be_moved(folder):
    assert not allows(view(), "file-write-unlink", path=folder)
    assert allows(view(), "file-write-unlink", path=folder / "file")


@pytest.mark.parametrize("network", [False, True])
def test_only_listed_sysctls_can_be_read(network):
    names = ["hw.ncpu", "kern.osrelease", "kern.procargs", "kern.procargs2.1", "kern.proc.all", "any.other"]

    readable = [name for name in names if allows(view(network=network), "sysctl-read", sysctl_name=name)]

    assert readable == ["hw.ncpu", "kern.osrelease"]


def test_process_info_is_denied_outright_before_it_is_allowed_inside_the_sandbox():
    assert [rule for rule in parse(seatbelt.build_profile(view())) if "process-info*" in rule] == [
        ["deny", "process-info*"],
        ["allow", "process-info*", ["target", "self"], ["target", "same-sandbox"]],
    ]


def test_a_command_can_open_a_terminal_and_cannot_use_the_users():
    assert (access(view(), "/dev/ptmx"), access(view(), "/dev/ttys004", **OWN_TERMINAL)) == ("rw", "rw")
    assert (access(view(), "/dev/ttys001"), allows(view(), "file-ioctl", path="/dev/ttys001")) == ("", False)


def test_preferences_and_keychains_are_out_of_reach():
    at_home = view(HOME, homes=(), network=True)

    assert not allows(at_home, "user-preference-read", preference_domain="com.example.mail")
    assert access(at_home, HOME / "Library/Keychains/login.keychain-db") == ""


@pytest.mark.parametrize("network", [False, True])
def test_addresses_and_their_services_come_only_with_a_network_and_unix_sockets_never(network):
    confined = view(network=network)

    assert {
        allows(confined, "network-outbound", remote="ip"),
        allows(confined, "network-bind", local="ip"),
        allows(confined, "mach-lookup", global_name="com.apple.SecurityServer"),
        allows(confined, "system-socket", socket_domain="AF_SYSTEM", socket_protocol="2"),
    } == {network}
    assert not allows(confined, "system-socket", socket_domain="AF_SYSTEM", socket_protocol="1")
    assert not allows(confined, "network-outbound", path=ROOT / "agent.sock")


def test_apples_tools_are_sent_to_the_sessions_folders():
    assert allows(view(), "mach-lookup", global_name="com.apple.bsd.dirhelper")
    assert seatbelt.build_launch(view(), ["git"]).environment == {
        "PATH": "/usr/bin",
        "xcrun_db": f"{SCRATCH}/tmp/xcrun_db",
        "DIRHELPER_USER_DIR_SUFFIX": "tierline-x",
    }


def test_a_scratch_folder_elsewhere_opens_only_its_own_tmp():
    elsewhere = view(scratch=Path("/private/tmp/tierline-x"))

    assert [access(elsewhere, elsewhere.scratch / name) for name in ("tmp/file", "file")] == ["rw", ""]
    assert "DIRHELPER_USER_DIR_SUFFIX" not in seatbelt.build_launch(elsewhere, ["git"]).environment
