"""The file system that every box starts from: this distribution, with systemd and Python and little else."""

import fcntl
import platform
import shutil
import subprocess
import zlib

PACKAGES = "systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,python3-venv,login,procps,man-db"
# These would change the host's kernel, or want a console or a network.
MASKED = """
systemd-sysctl.service systemd-modules-load.service systemd-binfmt.service systemd-random-seed.service
systemd-pstore.service systemd-journald-audit.socket proc-sys-fs-binfmt_misc.automount proc-sys-fs-binfmt_misc.mount
sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount sys-fs-fuse-connections.mount
dev-hugepages.mount console-getty.service getty.target e2scrub_reap.service e2scrub_all.timer fstrim.timer
apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer man-db.timer
"""


def get(cache):
    """Built once, from the host's own apt sources, and then kept in `cache`."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    image = cache / f"{suite}-{zlib.crc32((PACKAGES + MASKED).encode()):08x}"
    cache.mkdir(parents=True, exist_ok=True)
    cache.chmod(0o700)  # it holds setuid programs that nobody updates
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            draft = cache / "draft"
            shutil.rmtree(draft, ignore_errors=True)
            _build(suite, draft)
            draft.rename(image)
    return image


def _build(suite, root):
    wanted = ["--format", "deb $(REPO_URI) $(RELEASE) $(COMPONENT)", "Created-By: Packages", f"Release: {suite}"]
    sources = subprocess.check_output(["apt-get", "indextargets", *wanted], text=True)
    assert sources, "apt has no lists: run `apt-get update`"
    options = ["--quiet", "--mode=root", "--variant=apt", f"--include={PACKAGES}", "--dpkgopt=force-unsafe-io"]
    subprocess.run(["mmdebstrap", *options, suite, root, "-"], input=sources, text=True, check=True)
    subprocess.run(["chroot", root, "systemctl", "--quiet", "--root=/", "mask", *MASKED.split()], check=True)
    for person in ("alice", "bob"):
        subprocess.run(["chroot", root, "useradd", "--create-home", "--shell", "/bin/bash", person], check=True)
    (root / "etc/default/locale").write_text("LANG=C.UTF-8\n")
    (root / "etc/hostname").write_text("box\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost box\n")
    (root / "var/lib/man-db/auto-update").unlink(missing_ok=True)
