"""A seccomp filter that closes the exits which namespaces leave open, above all the host's Unix sockets."""

import errno
import struct

# For each machine: its audit number, then socket and socketpair, then the three calls that reach the user's keyring.
_GENERIC_SYSCALLS = (198, 199, 217, 218, 219)
MACHINES = {
    "x86_64": (0xC000003E, 41, 53, 248, 249, 250),
    "aarch64": (0xC00000B7, *_GENERIC_SYSCALLS),
    "riscv64": (0xC00000F3, *_GENERIC_SYSCALLS),
}
_IO_URING = (425, 426, 427)  # A ring can open a socket with no further system call.
_X32 = 0x40000000
_AF_UNIX = 1
_AF_VSOCK = 40
_SOCK_STREAM = 1
_SOCK_SEQPACKET = 5

_LOAD = 0x20
_AND = 0x54
_EQUALS = 0x15
_AT_LEAST = 0x35
_RETURN = 0x06
# Offsets in the kernel's `seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_SECOND_ARGUMENT = 24
ALLOW = 0x7FFF0000
REFUSE = 0x50000 | errno.EPERM
ABSENT = 0x50000 | 38
KILL = 0x80000000

BPFInstruction = tuple[int, int, int, int]  # What to do, how many to skip if true and if false, and the operand.


def build_filter(machine: str) -> bytes:
    """The filter, in classic BPF."""
    architecture, socket, socketpair, *keyring = MACHINES[machine]
    families = [
        _load(_FIRST_ARGUMENT),
        *_if_equal(_AF_UNIX, _return_action(REFUSE)),
        *_if_equal(_AF_VSOCK, _return_action(REFUSE)),
        _return_action(ALLOW),
    ]
    # A pair of streams stays joined for good, whereas one end of a datagram pair can send to any address.
    kinds = [
        _load(_SECOND_ARGUMENT),
        (_AND, 0, 0, 0xF),
        *_if_equal(_SOCK_STREAM, _return_action(ALLOW)),
        *_if_equal(_SOCK_SEQPACKET, _return_action(ALLOW)),
    ]
    instructions = [
        _load(_ARCHITECTURE),
        (_EQUALS, 1, 0, architecture),
        _return_action(KILL),  # A 32-bit program numbers its calls otherwise.
        _load(_NUMBER),
        (_AT_LEAST, 0, 1, _X32),
        _return_action(ABSENT),
        *(step for number in (*_IO_URING, *keyring) for step in _if_equal(number, _return_action(ABSENT))),
        *_if_equal(socket, *families),
        *_if_equal(socketpair, *kinds, _return_action(REFUSE)),
        _return_action(ALLOW),
    ]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in instructions)


def _load(offset: int) -> BPFInstruction:
    return _LOAD, 0, 0, offset


def _return_action(action: int) -> BPFInstruction:
    return _RETURN, 0, 0, action


def _if_equal(value: int, *then: BPFInstruction) -> list[BPFInstruction]:
    return [(_EQUALS, 0, len(then), value), *then]
