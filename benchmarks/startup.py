"""Times `gpuctl run -- true` against a bare Python start, interleaved, and prints the medians."""

import os
import statistics
import sys
import time
from pathlib import Path

ROUNDS = 300
BIN = Path(sys.executable).parent


def timed(argv: list[str]) -> float:
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(argv[0], argv, os.environ), 0)
    if status:
        sys.exit(f"{argv} failed")
    return (time.perf_counter() - start) * 1000


def main() -> None:
    if "--inside" not in sys.argv:
        os.execv(BIN / "gpud", [str(BIN / "gpud"), "try", "--simulate", "4", sys.executable, __file__, "--inside"])
    commands = {
        "python -I -S -c pass": [sys.executable, "-I", "-S", "-c", "pass"],
        "gpuctl run -- true": [str(BIN / "gpuctl"), "run", "--", "true"],
        "gpuctl ls --free": ["/bin/sh", "-c", f"exec {BIN}/gpuctl ls --free >/dev/null"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, argv in commands.items():
            times[name].append(timed(argv))
    base = statistics.median(times["python -I -S -c pass"])
    for name, values in times.items():
        print(f"{name:22} {statistics.median(values):6.1f} ms  {statistics.median(values) / base:.2f} x")


if __name__ == "__main__":
    main()
