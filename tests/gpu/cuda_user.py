"""Takes a gigabyte on the first visible GPU, prints its pid and that GPU's UUID, and waits on stdin.

It calls the driver's own library, so it needs no CUDA toolkit.
"""

import ctypes
import os
import sys
import uuid

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with {code}")


device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
identity = ctypes.create_string_buffer(16)
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDeviceGetUuid", identity, device)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(1 << 30))
print(os.getpid(), f"GPU-{uuid.UUID(bytes=identity.raw)}", flush=True)
sys.stdin.read()
