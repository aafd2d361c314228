"""A virtual machine with a kernel of its own and no network. It is emulated, so it needs no KVM."""

import json
import select
import subprocess
import time

PATIENCE = 600
RAM = "1200M"
KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rw console=ttyS0 quiet panic=1 mitigations=off apparmor=0 "
    "systemd.journald.forward_to_console=1 "
    f"systemd.mask=ssh.service systemd.mask=user@.service systemd.default_timeout_start_sec={PATIENCE}"
)


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1)


class Machine:
    def __init__(self, kernel, disk):
        self._kernel, self._disk = kernel, disk
        self._console = disk.with_suffix(".console")
        self._qemu = None

    def boot(self):
        command = ["qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", RAM, "-nodefaults", "-no-reboot"]
        command += ["-display", "none", "-serial", f"file:{self._console}", "-serial", "stdio"]
        command += ["-kernel", self._kernel, "-append", KERNEL_OPTIONS]
        command += ["-drive", f"file={self._disk},format=raw,if=none,id=disk", "-device", "nvme,drive=disk,serial=1"]
        self._qemu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._answer() == "ready"

    def cut_power(self):
        """What its kernel has not yet written to the disk is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.communicate()
            self._qemu = None

    def _answer(self):
        is_ready = select.select([self._qemu.stdout], [], [], PATIENCE)[0]
        line = self._qemu.stdout.readline() if is_ready else b""
        assert line, f"the machine does not answer:\n{self._console.read_text(errors='replace')[-3000:]}"
        return json.loads(line)

    def _ask(self, *request):
        self._qemu.stdin.write(json.dumps(request).encode() + b"\n")
        self._qemu.stdin.flush()
        return self._answer()

    def run(self, script, user=None):
        """Run a shell command as root, or in a login session of `user`."""
        command = ["su", "--login", user, "--command", script] if user else ["sh", "-c", script]
        return subprocess.CompletedProcess(script, *self._ask("run", *command))

    def ok(self, script, user=None):
        result = self.run(script, user)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def until(self, script):
        """Wait until a shell command succeeds."""
        until(lambda: self.run(script).returncode == 0, f"`{script}`")

    def submit(self, arguments, user="alice"):
        return int(self.ok(f"gpuctl submit {arguments}", user))

    def job(self, id):
        return self._ask("call", "show", {"job": id})["job"]

    def ended(self, id):
        until(lambda: self.job(id)["ended"], f"job {id} to end")
        return self.job(id)

    def cancel(self, id):
        self._ask("call", "cancel", {"job": id, "force": True})
