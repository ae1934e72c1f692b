"""A system call filter that closes the ways out that namespaces leave open, above all the host's Unix sockets."""

import errno
import struct

# For each machine: its audit number, then socket and socketpair, then the three calls that reach the user's keyring.
_GENERIC = (198, 199, 217, 218, 219)
MACHINES = {
    "x86_64": (0xC000003E, 41, 53, 248, 249, 250),
    "aarch64": (0xC00000B7, *_GENERIC),
    "riscv64": (0xC00000F3, *_GENERIC),
}
_IO_URING = (425, 426, 427)  # A ring can open a socket with no further system call.
_X32 = 0x40000000
_AF_UNIX, _AF_VSOCK, _SOCK_STREAM, _SOCK_SEQPACKET = 1, 40, 1, 5

_LOAD, _AND, _EQUALS, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST, _SECOND = 0, 4, 16, 24  # Places in the kernel's description of a call.
ALLOW, REFUSE, ABSENT, KILL = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | 38, 0x80000000

Instruction = tuple[int, int, int, int]  # What to do, how many to skip if true and if false, and the operand.


def program(machine: str) -> bytes:
    """The filter, in classic BPF."""
    architecture, socket, socketpair, *keyring = MACHINES[machine]
    families = [_load(_FIRST), *_when(_AF_UNIX, _end(REFUSE)), *_when(_AF_VSOCK, _end(REFUSE)), _end(ALLOW)]
    # A pair of streams stays joined for good, whereas one end of a datagram pair can send to any address.
    kinds = [_load(_SECOND), (_AND, 0, 0, 0xF), *_when(_SOCK_STREAM, _end(ALLOW)), *_when(_SOCK_SEQPACKET, _end(ALLOW))]
    instructions = [
        _load(_ARCHITECTURE),
        (_EQUALS, 1, 0, architecture),
        _end(KILL),  # A 32-bit program numbers its calls otherwise.
        _load(_NUMBER),
        (_AT_LEAST, 0, 1, _X32),
        _end(ABSENT),
        *(step for number in (*_IO_URING, *keyring) for step in _when(number, _end(ABSENT))),
        *_when(socket, *families),
        *_when(socketpair, *kinds, _end(REFUSE)),
        _end(ALLOW),
    ]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in instructions)


def _load(place: int) -> Instruction:
    return _LOAD, 0, 0, place


def _end(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def _when(value: int, *then: Instruction) -> list[Instruction]:
    return [(_EQUALS, 0, len(then), value), *then]
