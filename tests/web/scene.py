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
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.harness import Gpud, as_user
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
    folder = gpud.folder
    accounts = (f"{name}:x:{uid}:{uid}::{folder}:/bin/sh\n" for name, uid in USERS.items())
    (folder / "passwd").write_text("".join(accounts))
    subprocess.run(["mount", "--bind", folder / "passwd", "/etc/passwd"], check=True)
    socket.sethostname("gpu1")
    for name in ("torchrun", "jupyter", "train"):
        (folder / name).write_text(TRAIN if name == "train" else "#!/bin/sh\nexec sleep 9999\n")
        (folder / name).chmod(0o755)
    gpud.env["PATH"] += f":{folder}"
    (folder / "machine.toml").write_text("[[gpu]]\ncount = 8\n")
    gpud.tables = f'[idle]\nwarn = "{seconds / 3}s"\n'
    gpud.start(folder / "machine.toml", socket_mode="0666", cgroups=True)
    bob, carol, dave = (as_user(USERS[name]) for name in ("bob", "carol", "dave"))

    gpud.ctl("wait", gpud.submit("--name", "evaluate", "sh", "-c", "echo no such checkpoint; sleep 1; exit 3"))
    gpud.spawn("run", "--gpu-ids", "0,1,2,3", "--time", "6h", "torchrun", "pretrain.py", "--model", "7b", user=bob)
    first = gpud.await_state(2, "running")["pid"]
    gpud.spawn("run", "--gpu-ids", "4", "jupyter", "lab", user=carol)
    idle = gpud.await_state(3, "running")["pid"]
    own = gpud.await_state(gpud.submit("--gpu-ids", "5", "train", "--lr", "3e-4"), "running")["pid"]
    pids = [first] * 4 + [idle, own, gpud.popen([*dave, "sleep", "9999"]).pid, None]
    machine(folder / "machine.toml", pids, 0)
    gpud.queue("-n", "4", "torchrun", "finetune.py", user=dave)
    gpud.submit("-n", "2", "--name", "ablation", "--array", "0-23", "train", "--seed", "{task}")
    for second in range(seconds):
        machine(folder / "machine.toml", pids, second)
        time.sleep(1)


def main(out, seconds):
    with tempfile.TemporaryDirectory(prefix="gpud-test-") as name, sync_playwright() as playwright:
        Path(name).chmod(0o755)
        gpud = Gpud(Path(name))
        try:
            stage(gpud, seconds)
            web, browser = Web(gpud), launch(playwright)
            for label, width, scheme in (("wide", 1280, "light"), ("dark", 1280, "dark"), ("phone", 375, "light")):
                page = browser.new_page(viewport={"width": width, "height": 600}, color_scheme=scheme)
                page.on("pageerror", print)
                for title, place in (("now", ""), ("submit", "submit"), ("usage", "usage"), ("job", "job/4")):
                    page.goto(f"{web.url}#/{place}")
                    page.wait_for_timeout(2500)
                    page.screenshot(path=out / f"{title}-{label}.png", full_page=True)
        finally:
            gpud.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
