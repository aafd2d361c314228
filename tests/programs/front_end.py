"""Starts a kernel that has gpuctl's extension, with its arguments before the kernel's command, and runs cells in it.

Each line of stdin is a cell's code as JSON, or null for an interrupt. Each line of stdout is a pair as JSON: the name
of a stream and its text, or "end" and the status of a cell.
"""

import json
import os
import queue
import subprocess
import sys
import threading

from jupyter_client import KernelManager


def say(*pair):
    print(json.dumps(pair), flush=True)


def read_orders(manager, cells):
    for line in sys.stdin:
        code = json.loads(line)
        if code is None:
            manager.interrupt_kernel()
        else:
            cells.put(code)
    os._exit(0)


def show(message):
    if message["msg_type"] == "stream":
        say(message["content"]["name"], message["content"]["text"])
    elif message["msg_type"] == "error":
        say("stderr", "\n".join(message["content"]["traceback"]))


def main():
    manager = KernelManager(transport="ipc", ip="kernel")
    kernel = [sys.executable, "-m", "ipykernel_launcher", "--ext", "gpuctl", "-f", "{connection_file}"]
    manager.kernel_spec.argv = [*sys.argv[1:], *kernel]
    manager.start_kernel(stdout=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=60)
    cells = queue.Queue()
    threading.Thread(target=read_orders, args=(manager, cells), daemon=True).start()
    while True:
        reply = client.execute_interactive(cells.get(), output_hook=show, allow_stdin=False)
        say("end", reply["content"]["status"])


if __name__ == "__main__":
    main()
