"""Stages a busy simulated machine and photographs the page: `make screenshot`.

It needs root, and namespaces of its own in which to give the machine and its users their names.
"""

import math
import random
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.harness import Gpud, as_user
from tests.web.past import HOUR, give_past
from tests.web.support import Web, launch

USERS = {"alice": 0, "bob": 61001, "carol": 61002, "dave": 61003}
TRAIN = r"""#!/bin/sh
printf '\033[1;34mINFO\033[0m loaded 1.2M examples\n\033[33mWARNING\033[0m no checkpoint, starting afresh\n'
for epoch in $(seq 99); do
    for n in $(seq 20); do
        printf '\repoch %s \033[32m%-20s\033[0m %3s%%' "$epoch" "$(printf '#%.0s' $(seq $n))" $((n * 5)); sleep 0.5
    done
    echo "  loss 0.$((900 / epoch))"
done
"""
STUDY = """#!/bin/sh
case $1-$2 in
256-[12]) echo "torch.OutOfMemoryError: CUDA out of memory"; exit 1;;
64-0) echo "KeyError: 'val_loss'"; exit 2;;
esac
"""
# A user, a GPU, and how many hours ago the job began and ended.
PAST = [("carol", 0, 7.5, 4), ("dave", 1, 6, 1.5), ("bob", 5, 7, 0.5)]
SIZES = {"wide": (1280, "light"), "dark": (1280, "dark"), "phone": (375, "light"), "phone-dark": (375, "dark")}


def machine(path, pids, second):
    """Each GPU's use and memory, in the manner of its job."""
    wobble = random.Random(second)
    training = [(12 if second % 70 < 8 else wobble.randint(90, 100), 62 + min(second, 40) // 8) for _ in range(4)]
    starved = (round(42 + 25 * math.sin(second / 9)) + wobble.randint(0, 9), 31)
    figures = [*training, (0, 18), starved, (wobble.randint(48, 60), 18), (0, 0)]
    text = ""
    for (use, memory), pid in zip(figures, pids, strict=True):
        text += f"[[gpu]]\nutilization = {use}\n" + f'[[gpu.process]]\npid = {pid}\nmemory = "{memory}G"\n' * bool(pid)
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def stage(gpud, seconds):
    """Returns the id of the job whose page is worth a picture."""
    folder = gpud.folder
    accounts = (f"{name}:x:{uid}:{uid}::{folder}:/bin/sh\n" for name, uid in USERS.items())
    (folder / "passwd").write_text("".join(accounts))
    subprocess.run(["mount", "--bind", folder / "passwd", "/etc/passwd"], check=True)
    socket.sethostname("gpu1")
    sleeper = "#!/bin/sh\nexec sleep 9999\n"
    for name, script in (("torchrun", sleeper), ("jupyter", sleeper), ("train", TRAIN), ("study", STUDY)):
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    gpud.env["PATH"] += f":{folder}"
    (folder / "machine.toml").write_text("[[gpu]]\ncount = 8\n")
    gpud.tables = f'[idle]\nwarn = "{seconds / 3}s"\n'
    give_past(gpud, [(user, gpu, begun * HOUR, ended * HOUR) for user, gpu, begun, ended in PAST])
    gpud.start(folder / "machine.toml", socket_mode="0666", cgroups=True)
    bob, carol, dave = (as_user(USERS[name]) for name in ("bob", "carol", "dave"))

    gpud.ctl("wait", gpud.submit("--name", "evaluate", "sh", "-c", "echo no such checkpoint; sleep 1; exit 3"))
    gpud.spawn("run", "--gpu-ids", "0,1,2,3", "--time", "6h", "torchrun", "pretrain.py", "--model", "7b", user=bob)
    first = gpud.await_state(len(PAST) + 2, "running")["pid"]
    gpud.spawn("run", "--gpu-ids", "4", "jupyter", "lab", user=carol)
    idle = gpud.await_state(len(PAST) + 3, "running")["pid"]
    training = gpud.submit("--gpu-ids", "5", "--time", "4h", "train", "--lr", "3e-4")
    own = gpud.await_state(training, "running")["pid"]
    pids = [first] * 4 + [idle, own, gpud.popen([*dave, "sleep", "9999"]).pid, None]
    machine(folder / "machine.toml", pids, 0)
    gpud.queue("-n", "4", "torchrun", "finetune.py", user=dave)
    gpud.submit("-n", "2", "--name", "ablation", "--time", "2h", "--array", "0-23", "train", "--seed", "{task}")
    for second in range(seconds):
        machine(folder / "machine.toml", pids, second)
        time.sleep(1)
    return training


def stage_plans(gpud):
    """Bookings and a study, which the first page is photographed without. Returns the study's id."""
    gpud.ok("reserve", "--gpu-ids", "0,1", "--from", "+9h", "--time", "5h", "--user", "carol", "--reason", "deadline")
    gpud.ok("drain", "6", "7", "--from", "+12h", "--time", "3h", "--reason", "new fans")
    grid = ["--param", "batch=32,64,256", "--param", "seed=0-3"]
    study = gpud.submit("-n", "0", "--name", "batch size", *grid, "study", "{batch}", "{seed}")
    gpud.await_state(study, "failed")
    return study


def photograph(browser, web, out, title, place, button=None):
    """With `button`, it is the dialog which that opens."""
    for label, (width, scheme) in SIZES.items():
        with browser.new_page(viewport={"width": width, "height": 700}, color_scheme=scheme) as page:
            page.on("pageerror", print)
            page.goto(f"{web.url}#/{place}")
            if button:
                page.get_by_role("button", name=button).click()
            page.wait_for_timeout(1500)
            page.screenshot(path=out / f"{title}-{label}.png", full_page=not button)


def main(out, seconds):
    with tempfile.TemporaryDirectory(prefix="gpud-test-") as name, sync_playwright() as playwright:
        Path(name).chmod(0o755)
        gpud = Gpud(Path(name))
        try:
            training = stage(gpud, seconds)
            take = partial(photograph, launch(playwright), Web(gpud), out)
            take("now", "")
            take("job", f"job/{training}")
            study = stage_plans(gpud)
            for title in ("timeline", "submit", "usage"):
                take(title, title)
            take("sweep", f"job/{study}")
            take("retry", f"job/{study}", "Retry these: CUDA")
            take("booking", "timeline", "Book GPUs")
            take("change", "timeline", "Change R1")
        finally:
            gpud.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
