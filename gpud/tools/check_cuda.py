"""The CUDA process of `gpud check --suspend`. It is run as a script, and needs only the driver's own library.

It prints its job's id and its pid, fills some GPU memory, and prints the GPU's UUID. After a line on stdin it reads
the memory back, makes new calls, and prints "intact". Any failure is a line on stderr, and exit status 1.
"""

import ctypes
import os
import sys
import uuid

INTACT = "intact"
_PIECE = 1 << 20
_PIECES = 64


class _Gpu:
    """The first one that is visible."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            sys.exit(f"cannot load CUDA: {error}")
        self._device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self._device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid", raw, self._device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def allocate(self, size: int) -> int:
        address = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address.value

    def write(self, address: int, data: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), data, ctypes.c_size_t(len(data)))

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return data.raw

    def fill(self, address: int, byte: int, size: int) -> None:
        self._call("cuMemsetD8_v2", ctypes.c_uint64(address), byte, ctypes.c_size_t(size))

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")


def _piece(noise: bytes, number: int) -> bytes:
    """Each differs, so that memory which comes back in another order is noticed."""
    return noise[number : number + _PIECE]


def main() -> None:
    print(os.environ["GPUD_JOB_ID"], os.getpid(), flush=True)
    gpu, noise = _Gpu(), os.urandom(_PIECE + _PIECES)
    address = gpu.allocate(_PIECES * _PIECE)
    for number in range(_PIECES):
        gpu.write(address + number * _PIECE, _piece(noise, number))
    gpu.synchronize()
    print(gpu.uuid(), flush=True)

    if not sys.stdin.readline():
        return
    for number in range(_PIECES):
        if gpu.read(address + number * _PIECE, _PIECE) != _piece(noise, number):
            sys.exit("its GPU memory has changed")
    fresh = gpu.allocate(_PIECE)
    gpu.fill(fresh, 0x5A, _PIECE)
    gpu.synchronize()
    if gpu.read(fresh, _PIECE) != b"\x5a" * _PIECE:
        sys.exit("new GPU memory does not hold what was written to it")
    print(INTACT, flush=True)


if __name__ == "__main__":
    main()
