"""Device filters: small BPF programs on a cgroup, which decide who may open /dev/nvidiaN.

A filter acts at open, stays when the daemon exits, and goes with its cgroup. Every filter above a process
is asked, and one denial wins. All other devices, nvidiactl and nvidia-uvm among them, are left alone.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

NVIDIA_MAJOR = 195
_FIRST_SHARED_MINOR = 254  # nvidia-modeset, then nvidiactl

_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH, _PROG_DETACH, _PROG_GET_FD_BY_ID, _OBJ_GET_INFO_BY_FD, _PROG_QUERY = 5, 8, 9, 13, 15, 16
_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 15, 6, 2
_CHARACTER_DEVICE = 2
_GET_CURRENT_UID_GID = 15
# Opcodes. The jumps compare the low 32 bits of a register with a constant.
_LOAD, _AND, _SET, _IF_EQUAL, _IF_OTHER, _IF_AT_LEAST, _CALL, _EXIT = 0x61, 0x57, 0xB7, 0x16, 0x56, 0x36, 0x85, 0x95

_Step = tuple[int, int, int, int | str]  # the opcode, its registers, a constant, and an offset or a label

_libc = ctypes.CDLL(None, use_errno=True)


def only(minors: Iterable[int]) -> bytes:
    """A program that allows these GPUs and no other."""
    return _program([(_IF_EQUAL, 2, minor, "allow") for minor in minors])


def none(minors: Collection[int] | None) -> bytes:
    """A program that denies these GPUs, or all of them."""
    if minors is None:
        return only([])
    return only(minor for minor in range(_FIRST_SHARED_MINOR) if minor not in minors)


def none_but_for_root(minors: Iterable[int] | None) -> bytes:
    """The same, but root must still be able to run nvidia-smi."""
    listed: list[_Step] = []
    if minors is not None:
        listed += [(_IF_EQUAL, 2, minor, "root") for minor in minors]
        listed.append((_IF_AT_LEAST, 2, 0, "allow"))
    return _program([*listed, (_CALL, 0, _GET_CURRENT_UID_GID, 0), (_IF_EQUAL, 0, 0, "allow")])


def _program(rules: list[_Step]) -> bytes:
    """A GPU for which none of `rules` jumps to "allow" is denied.

    Register 1 points at the request: its kind, the major and the minor. `rules` find the minor in register 2.
    """
    steps = [
        (_LOAD, 0x12, 0, 0),
        (_AND, 2, 0xFFFF, 0),
        (_IF_OTHER, 2, _CHARACTER_DEVICE, "allow"),
        (_LOAD, 0x12, 0, 4),
        (_IF_OTHER, 2, NVIDIA_MAJOR, "allow"),
        (_LOAD, 0x12, 0, 8),
        (_IF_AT_LEAST, 2, _FIRST_SHARED_MINOR, "allow"),
        *rules,
        (_SET, 0, 0, 0),
        (_EXIT, 0, 0, 0),
        (_SET, 0, 1, 0),
        (_EXIT, 0, 0, 0),
    ]
    # "root" is the first of the two rules with which `none_but_for_root` ends.
    labels = {"allow": len(steps) - 2, "root": len(steps) - 6}
    program = b""
    for at, (code, registers, constant, to) in enumerate(steps):
        offset = labels[to] - at - 1 if isinstance(to, str) else to
        program += struct.pack("BBhi", code, registers, offset, constant)
    return program


def _bpf(command: int, layout: str, *fields: object) -> tuple[int, tuple[int, ...]]:
    """The call's result, and its fields as the kernel left them."""
    number = _SYSCALL.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "gpud does not know this processor's bpf call")
    attributes = ctypes.create_string_buffer(struct.pack(layout, *fields), 128)
    result = _libc.syscall(number, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result, struct.unpack_from(layout, attributes)


@contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def attach(cgroup: Path, name: str, program: bytes) -> None:
    """`name`, of up to 15 letters, digits and underscores, is how `detach` finds it again."""
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    loaded, _ = _bpf(_PROG_LOAD, "IIQQ24x16s", _TYPE_CGROUP_DEVICE, len(program) // 8, *addresses, name.encode())
    with _closing(loaded), _closing(os.open(cgroup, os.O_RDONLY)) as target:
        _bpf(_PROG_ATTACH, "IIII", target, loaded, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI)


def _attached(cgroup: Path, name: str) -> Iterator[tuple[int, int]]:
    """A descriptor of the cgroup, and one of each filter of this name on it, the newest first."""
    ids = (ctypes.c_uint32 * 64)()
    with _closing(os.open(cgroup, os.O_RDONLY)) as target:
        _, fields = _bpf(_PROG_QUERY, "IIIIQI", target, _ATTACH_CGROUP_DEVICE, 0, 0, ctypes.addressof(ids), len(ids))
        for id in reversed(ids[: fields[-1]]):
            with _closing(_bpf(_PROG_GET_FD_BY_ID, "I", id)[0]) as program:
                info = ctypes.create_string_buffer(80)
                _bpf(_OBJ_GET_INFO_BY_FD, "IIQ", program, len(info), ctypes.addressof(info))
                if info.raw[64:].rstrip(b"\0") == name.encode():
                    yield target, program


def is_attached(cgroup: Path, name: str) -> bool:
    return bool(list(_attached(cgroup, name)))


def detach(cgroup: Path, name: str, *, keep_newest: bool = False) -> int:
    """Take off the filters of this name, and return how many. Others', such as systemd's, stay."""
    removed = 0
    for target, program in islice(_attached(cgroup, name), 1 if keep_newest else 0, None):
        _bpf(_PROG_DETACH, "III", target, program, _ATTACH_CGROUP_DEVICE)
        removed += 1
    return removed
