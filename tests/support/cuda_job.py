"""A job for the stand-in libcuda.so.1. It fills GPU memory with a pattern, and prints its pid.

Without --gate it then obeys lines on stdin, until that ends:

    check   reads the memory back, and prints "ok" or "corrupt"
    ping    prints "pong", with no CUDA call
    open    tries to open the file that is named after it, and prints "allowed" or "denied"
    fork    forks a child that only waits, as a loader's worker does, and prints its pid
    exit    exits with 0

A check runs in a thread of its own, so a ping is answered while a check is blocked.
"""

import argparse
import ctypes
import os
import signal
import sys
import threading
import time

MIB = 1 << 20
UNITS = {"M": MIB, "G": 1 << 30}

cuda = ctypes.CDLL("libcuda.so.1")


def say(text):
    os.write(1, f"{text}\n".encode())


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        os.write(2, f"{name} failed with {code}\n".encode())
        os._exit(1)


def size(text):
    return int(text[:-1]) * UNITS[text[-1]]


def allocate(amount, managed=False):
    address = ctypes.c_uint64()
    if managed:
        call("cuMemAllocManaged", ctypes.byref(address), ctypes.c_size_t(amount), 1)
    else:
        call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(amount))
    return address.value


def pattern(offset):
    return (offset + 1).to_bytes(8, "little") * (MIB // 8)


class Memory:
    def __init__(self, amount, managed):
        device, self.context = ctypes.c_int(), ctypes.c_void_p()
        call("cuInit", 0)
        call("cuDeviceGet", ctypes.byref(device), 0)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), device)
        call("cuCtxSetCurrent", self.context)
        self.offsets = range(0, amount, MIB)
        self.address = allocate(amount, managed)
        for offset in self.offsets:
            call("cuMemcpyHtoD_v2", ctypes.c_uint64(self.address + offset), pattern(offset), ctypes.c_size_t(MIB))

    def is_intact(self):
        call("cuCtxSetCurrent", self.context)
        buffer = ctypes.create_string_buffer(MIB)
        for offset in self.offsets:
            call("cuMemcpyDtoH_v2", buffer, ctypes.c_uint64(self.address + offset), ctypes.c_size_t(MIB))
            if buffer.raw != pattern(offset):
                return False
        return True

    def check(self, word="ok"):
        is_intact = self.is_intact()
        say(word if is_intact else "corrupt")
        return 0 if is_intact else 1


def obey(memory):
    for line in sys.stdin:
        order, _, file = line.strip().partition(" ")
        if order == "check":
            threading.Thread(target=memory.check).start()
        elif order == "ping":
            say("pong")
        elif order == "open":
            say("allowed" if may_open(file) else "denied")
        elif order == "fork":
            fork_a_worker()
        elif order == "exit":
            os._exit(0)
        else:
            sys.exit(f"unknown order: {order}")


def may_open(node):
    try:
        os.close(os.open(node, os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)  # no driver answers a test's node
    return True


def fork_a_worker():
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.close(writing)
        say(os.getpid())
        os.read(reading, 1)  # until the parent has gone
        os._exit(0)


def work(memory, gate, ticks):
    while not os.path.exists(gate):
        call("cuCtxSynchronize")
        if ticks:
            with open(ticks, "a") as file:
                file.write(".")
        time.sleep(0.02)
    sys.exit(memory.check())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--memory", type=size, default="4M", help="how much to fill")
    parser.add_argument("--untouched", type=size, help="how much more to take. From 1G up, it costs no RAM")
    parser.add_argument("--managed", action="store_true", help="use managed memory, which cannot be checkpointed")
    parser.add_argument("--gate", help="make CUDA calls until this file exists, then check. $NAME is expanded")
    parser.add_argument("--ticks", help="a file that grows by a byte after each of those calls. $NAME is expanded")
    parser.add_argument("--save", action="store_true", help='at SIGTERM, read the memory, print "saved" and exit')
    options = parser.parse_args()

    memory = Memory(options.memory, options.managed)
    if options.untouched:
        allocate(options.untouched)
    if options.save:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(memory.check("saved")))
    say(os.getpid())
    if options.gate:
        work(memory, os.path.expandvars(options.gate), os.path.expandvars(options.ticks or ""))
    else:
        obey(memory)


if __name__ == "__main__":
    main()
