"""This checkout's package for each Debian release, and 0.1.0's. Each is built again only when its sources change.

`python -m tests.system.packages` builds every package and image ahead of the tests.
"""

import fcntl
import hashlib
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.releases import source
from tests.support import images
from tests.system import image

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build/packages"
SOURCES = (
    "LICENSE",
    "README.md",
    "debian",
    "docs",
    "gpuctl",
    "gpud",
    "packaging",
    "pyproject.toml",
    "requirements.lock",
    "tools",
)
BUILD_PACKAGES = "build-essential,debhelper,python3-pip"
# Runs tools/deb of WORK/source in a throwaway copy of IMAGE. pip reaches its index as it does outside.
BUILD_IN_IMAGE = """
set -eu
image=$1
cd "$2"
mkdir changes work root
mount -t overlay -o "lowerdir=$image,upperdir=changes,workdir=work" overlay root
mkdir root/source
mount --bind source root/source
mount -t proc proc root/proc
for file in /etc/hosts /etc/resolv.conf /etc/pip.conf /etc/ssl/certs/ca-certificates.crt; do
    [ ! -e $file ] || cp --remove-destination $file root$file
done
exec chroot root env --unset=TMPDIR /source/tools/deb
"""


def get(release):
    return _get(ROOT, release, CACHE / release)


def get_old(release):
    return _get(source.get(), release, CACHE / f"{release}-{source.VERSION}")


def _get(checkout, release, folder):
    folder.mkdir(parents=True, exist_ok=True)
    package = folder / f"gpud-{_digest(checkout)}.deb"
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not package.exists():
            for old in folder.glob("*.deb"):
                old.unlink()
            _build(checkout, images.SUITES[release], package)
    return package


def _source_files(checkout):
    found = [path for name in SOURCES for path in (checkout / name, *(checkout / name).rglob("*"))]
    return sorted(path.relative_to(checkout) for path in found if path.is_file() and "__pycache__" not in path.parts)


def _digest(checkout):
    digest = hashlib.sha256()
    for file in _source_files(checkout):
        digest.update(bytes(file) + (checkout / file).read_bytes())
    return digest.hexdigest()[:12]


def _build(checkout, suite, package):
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        copy = Path(work, "source")
        for file in _source_files(checkout):
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / file, copy / file)
        if suite == platform.freedesktop_os_release().get("VERSION_CODENAME"):
            command = [copy / "tools/deb"]
        else:
            command = ["unshare", "--mount", "sh", "-c", BUILD_IN_IMAGE, "sh", images.get(suite, BUILD_PACKAGES), work]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        next(copy.glob("dist/gpud_*.deb")).rename(package)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(build, release) for release in images.SUITES for build in (get, image.get)]
        if source.is_in_history():
            builds.append(pool.submit(get_old, "debian12"))
        for build in builds:
            print(build.result())
