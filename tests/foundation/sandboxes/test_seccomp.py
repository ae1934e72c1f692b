"""What cannot be run here is read instead: the system call filter for each machine."""

import struct

import pytest

from tierline.foundation.sandboxes import seccomp


def filtered(machine, architecture, number, *arguments):
    """What the kernel would make of a system call."""
    call = struct.pack("<IIQ6Q", number, architecture, 0, *arguments, *[0] * (6 - len(arguments)))
    steps, at, value = list(struct.iter_unpack("<HBBI", seccomp.build_filter(machine))), 0, 0
    while (step := steps[at])[0] != 0x06:
        code, if_true, if_false, operand = step
        at += 1
        if code == 0x20:
            (value,) = struct.unpack_from("<I", call, operand)
        elif code == 0x54:
            value &= operand
        else:
            at += if_true if {0x15: value == operand, 0x35: value >= operand}[code] else if_false
    return step[3]


@pytest.mark.parametrize(
    ("machine", "architecture", "socket", "socketpair"),
    [("x86_64", 0xC000003E, 41, 53), ("aarch64", 0xC00000B7, 198, 199), ("riscv64", 0xC00000F3, 198, 199)],
)
def test_the_filter_closes_unix_sockets_by_every_route(machine, architecture, socket, socketpair):
    calls = {
        (socket, 2, 1): seccomp.ALLOW,
        (socketpair, 1, 1 | 0o2000000): seccomp.ALLOW,
        (socketpair, 1, 5): seccomp.ALLOW,
        (1, 1): seccomp.ALLOW,
        (socket, 1, 1): seccomp.REFUSE,
        (socket, 1 + 2**32, 1): seccomp.REFUSE,
        (socket, 40, 1): seccomp.REFUSE,
        (socketpair, 1, 2): seccomp.REFUSE,
        (socketpair, 1, 3): seccomp.REFUSE,
        (425,): seccomp.ABSENT,
        (0x40000000 + socket, 1, 1): seccomp.ABSENT,
    }
    assert {call: filtered(machine, architecture, *call) for call in calls} == calls
    assert filtered(machine, 0x40000003, 102) == seccomp.KILL  # i386's socketcall.
