"""Daemons that stand for a lab's hosts. Each is reached through a real ssh and sshd, over a pipe."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.harness import Gpud, need, need_program

SSHD = """
HostKey {key}
AuthorizedKeysFile {key}.pub
StrictModes no
UsePAM no
SetEnv PATH={PATH} GPUD_SOCKET={GPUD_SOCKET} XDG_STATE_HOME={XDG_STATE_HOME}
"""
SSH = """
Host {name}
    ProxyCommand {sshd}
    IdentityFile {key}
    IdentityAgent none
    UserKnownHostsFile {key}.known
    StrictHostKeyChecking accept-new
"""
# Root's sshd needs /run/sshd. A host then gets a /run of its own, for both its daemon and its sshd.
WITH_OWN_RUN = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"', "sh"]


def _start(host, machine, key):
    """Returns the command that serves one ssh connection."""
    sshd = f"/usr/sbin/sshd -ie -f {host.folder}/sshd"
    (host.folder / "sshd").write_text(SSHD.format(key=key, **host.env))
    if os.geteuid() != 0:
        host.start(machine)
        return sshd
    need(host.run([*WITH_OWN_RUN, "true"]).returncode == 0, "a mount namespace")
    host.prefix = WITH_OWN_RUN
    host.start(machine)
    return f"nsenter --mount --target {host.daemon.pid} {sshd}"


@contextmanager
def pool_of(laptop, **gpus):
    """By name, the daemons of the pool "lab". `laptop` is a Gpud that has none of its own."""
    for program in ("ssh", "/usr/sbin/sshd"):
        need_program(program)
    folder, key = laptop.folder, laptop.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    hosts, config = {}, "ControlPath /dev/null/none\nControlMaster no\n"
    try:
        for name, machine in gpus.items():
            (folder / name).mkdir()
            hosts[name] = Gpud(folder / name)
            config += SSH.format(name=name, key=key, sshd=_start(hosts[name], machine, key))
        (folder / "ssh_config").write_text(config)
        (folder / "bin").mkdir()
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        (folder / "bin/ssh").chmod(0o755)
        (folder / "gpud").mkdir()
        (folder / "gpud/targets.toml").write_text(f'[lab]\nhosts = {list(gpus)}\ntimeout = "30s"\n')
        laptop.env |= {"PATH": f"{folder}/bin:{laptop.env['PATH']}"}
        laptop.env |= {"XDG_CONFIG_HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
        yield hosts
    finally:
        for host in hosts.values():
            host.close()
