"""Stands for a notebook: starts a kernel through jupyter_client, and runs cells in it.

Its arguments are the name of an installed kernel, or else a command to put before a kernel that has gpuctl's extension.
Each line of stdin is an order as JSON: a list of the method of `FrontEnd` and its arguments. Each line of stdout is a
pair as JSON: the name of a stream and its text, "end" and the status of a cell, or an order's name and its result.
"""

import json
import os
import subprocess
import sys

import zmq
from jupyter_client import KernelManager

PATIENCE = 60


def say(*pair):
    print(json.dumps(pair), flush=True)


class FrontEnd:
    def __init__(self, arguments):
        options = json.loads(os.environ.get("MANAGER_OPTIONS", "{}"))
        if len(arguments) == 1:
            self.manager = KernelManager(kernel_name=arguments[0], **options)
        else:
            self.manager = KernelManager(transport="ipc", ip="kernel")
            kernel = [sys.executable, "-m", "ipykernel_launcher", "--ext", "gpuctl", "-f", "{connection_file}"]
            self.manager.kernel_spec.argv = [*arguments, *kernel]
        self.manager.start_kernel(stdout=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=PATIENCE)
        self.cells = []  # the ids of those that have yet to end
        self.statuses, self.idle = {}, set()

    def run(self, code):
        self.cells.append(self.client.execute(code))

    def interrupt(self):
        self.manager.interrupt_kernel()

    def signal(self, number):
        self.manager.signal_kernel(number)

    def info(self):
        """As a page that is loaded anew asks. It must be answered whatever the kernel's job is doing."""
        client = self.manager.client(session=type(self.client.session)(key=self.client.session.key))
        client.start_channels()
        client.wait_for_ready(timeout=PATIENCE)
        info = client.kernel_info(reply=True, timeout=PATIENCE)["content"]
        client.stop_channels()
        say("info", {"language": info["language_info"], "beats": self.client.hb_channel.is_beating()})

    def restart(self):
        self.manager.restart_kernel()
        self.client.wait_for_ready(timeout=PATIENCE)
        say("restart", None)

    def shutdown(self):
        process = self.manager.provisioner.process
        self.manager.shutdown_kernel()
        say("shutdown", process.returncode)

    def await_exit(self):
        say("await_exit", self.manager.provisioner.process.wait(PATIENCE))

    def on_output(self):
        message = self.client.get_iopub_msg()
        cell, content = message["parent_header"].get("msg_id"), message["content"]
        if cell not in self.cells:
            return
        if message["msg_type"] == "stream":
            say(content["name"], content["text"])
        elif message["msg_type"] == "error":
            say("stderr", "\n".join(content["traceback"]))
        elif content.get("execution_state") == "idle":
            self.idle.add(cell)

    def on_reply(self):
        message = self.client.get_shell_msg()
        self.statuses[message["parent_header"]["msg_id"]] = message["content"]["status"]

    def on_input(self):
        self.client.input(self.client.get_stdin_msg()["content"]["prompt"].upper())

    def on_order(self):
        line = b""
        while not line.endswith(b"\n"):
            line += os.read(0, 1) or os._exit(0)
        method, *arguments = json.loads(line)
        getattr(self, method)(*arguments)

    def serve(self):
        client, poller = self.client, zmq.Poller()
        handlers = {
            client.iopub_channel.socket: self.on_output,
            client.shell_channel.socket: self.on_reply,
            client.stdin_channel.socket: self.on_input,
            0: self.on_order,
        }
        for source in handlers:
            poller.register(source, zmq.POLLIN)
        while True:
            source, _ = poller.poll()[0]
            handlers[source]()
            while self.cells and self.cells[0] in self.idle and self.cells[0] in self.statuses:
                say("end", self.statuses[self.cells.pop(0)])


if __name__ == "__main__":
    FrontEnd(sys.argv[1:]).serve()
