import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import driver as fake_driver
from tests.support.harness import Gpud, need_cgroups, need_program
from tests.support.mounts import Freezable, small_disk

settings.register_profile("gpud", deadline=None, suppress_health_check=[HealthCheck.too_slow], database=None)
settings.load_profile("gpud")


@pytest.fixture(scope="session", autouse=True)
def _signals_as_at_a_prompt():
    """A suite started in the background or under nohup would hand its ignored signals to every job."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def folder():
    """Unlike tmp_path, short enough for a socket and open to other uids."""
    path = Path(tempfile.mkdtemp(prefix="gpud-test-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def gpud(folder):
    """A daemon that the test has yet to start."""
    daemon = Gpud(folder)
    yield daemon
    log = daemon.log.read_text(errors="replace") if daemon.log.exists() else ""
    print(log[-2000:])
    daemon.close()
    assert "Traceback" not in log


@pytest.fixture(params=["tree", "cgroup"])
def both_ways(request, gpud):
    """Runs a test twice: with jobs followed by process tree, and with a cgroup for each."""
    if request.param == "cgroup":
        need_cgroups()
        gpud.settings["cgroups"] = True


@pytest.fixture(scope="session")
def nvml_library():
    """The folder with the stand-ins for NVML and CUDA. Any uid may load them."""
    need_program("cc")
    with tempfile.TemporaryDirectory(prefix="gpud-test-lib-") as name:
        Path(name).chmod(0o755)
        yield fake_driver.build(Path(name))


@pytest.fixture
def make_driver(folder, nvml_library):
    def make(gpus, *flags):
        library = fake_driver.build(folder / "lib", *flags) if flags else nvml_library
        return fake_driver.Driver(folder / "nvml", library, gpus)

    return make


@pytest.fixture
def fill_disk(gpud):
    """Puts the state on a small disk. Calling it fills that, and gives the file to remove and the first refusal."""

    def fill():
        with suppress(OSError), (gpud.state / "filler").open("wb", buffering=0) as filler:
            while filler.write(b"x" * 4096):
                pass
        # The journal's last page has room for a little more.
        while (refused := gpud.ctl("run", "-n", "0", "--max-wait", "0", "true")).returncode != 125:
            pass
        return gpud.state / "filler", refused

    with small_disk(gpud.state, "256k"):
        yield fill


@pytest.fixture
def freezable(gpud):
    """It is thawed before the daemon's processes are cleaned up."""
    disk = Freezable(gpud.folder / "disk")
    yield disk
    disk.close()


@pytest.fixture
def directory(gpud):
    """The folder that steers the daemon's account look-ups. directory.c describes it."""
    need_program("cc")
    (folder := gpud.folder / "directory").mkdir()
    source = Path(__file__).parent / "support/directory.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", folder / "lib.so", source, "-ldl"], check=True)
    gpud.daemon_env |= {"LD_PRELOAD": str(folder / "lib.so"), "FAKE_DIRECTORY": str(folder)}
    return folder
