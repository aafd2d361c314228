"""The file system that every box starts from: Debian with systemd, sshd, Python and container engines."""

import json
import subprocess

from tests.support import images

PACKAGES = (
    "systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,python3-venv,login,procps,man-db,"
    "openssh-server,openssh-client,keyutils,iproute2,kmod,sudo,docker.io,docker-compose,busybox-static"
)
# Rootless podman needs a kernel of its own, and the virtual machine is a Debian 12.
MORE_PACKAGES = {"debian12": "podman,crun,uidmap,catatonit", "debian13": "docker-cli"}
DOCKER_SETTINGS = {
    "bridge": "none",
    "iptables": False,
    "ip6tables": False,
    "ip-forward": False,
    "ip-masq": False,
    "storage-driver": "vfs",
}
PEOPLE = ("alice", "bob")
# These would change the host's kernel, or want a console or a network.
MASKED = """
systemd-sysctl.service systemd-modules-load.service systemd-binfmt.service systemd-random-seed.service
systemd-pstore.service systemd-journald-audit.socket proc-sys-fs-binfmt_misc.automount proc-sys-fs-binfmt_misc.mount
sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount sys-fs-fuse-connections.mount
dev-hugepages.mount console-getty.service getty.target e2scrub_reap.service e2scrub_all.timer fstrim.timer
apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer man-db.timer
"""
SSH_CONFIG = """IdentityFile /etc/ssh/test_key
KexAlgorithms curve25519-sha256
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
BatchMode yes
LogLevel ERROR
"""


def get(release="debian12"):
    return images.get(images.SUITES[release], f"{PACKAGES},{MORE_PACKAGES[release]}", _customize, MASKED)


def _customize(root):
    def inside(*command):
        subprocess.run(["chroot", root, *command], check=True)

    inside("systemctl", "--quiet", "--root=/", "mask", *MASKED.split())
    # The tests that need an engine start it.
    for wanted in root.glob("etc/systemd/system/*.wants/*"):
        if wanted.name.startswith(("docker", "containerd", "podman")):
            wanted.unlink()
    (root / "etc/docker").mkdir(exist_ok=True)
    (root / "etc/docker/daemon.json").write_text(json.dumps(DOCKER_SETTINGS))
    # Root's key logs in as anyone.
    inside("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/etc/ssh/test_key")
    (root / "etc/ssh/sshd_config.d/test.conf").write_text("AuthorizedKeysFile /etc/ssh/test_key.pub\n")
    (root / "etc/ssh/ssh_config.d/test.conf").write_text(SSH_CONFIG)
    for person in PEOPLE:
        inside("useradd", "--create-home", "--shell", "/bin/bash", person)
    (root / "etc/default/locale").write_text("LANG=C.UTF-8\n")
    (root / "etc/hostname").write_text("box\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost box\n")
    (root / "var/lib/man-db/auto-update").unlink(missing_ok=True)
