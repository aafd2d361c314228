"""One bash, on the login node or here, that runs each request that it is sent on stdin."""

import os
import re
import shlex
import threading
import time
from dataclasses import dataclass

from gpuctl.client import connection, linux
from gpuctl.client.commands import inheritance
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import targets
from gpuctl.remote.ssh import transport
from gpuctl.remote.targets import Target

# A request that is cut off in transit lacks its closing quote, so no part of it runs.
_OPENING = r"""
gpud_do() {
    local said status
    { said=$(eval "$1" 2>&1 >&3 3>&- </dev/null); status=$?; } 3>&1
    printf 'MARK%s %sMARK' "$status" "$said"
}
cluster=$(SCONTROL show config 2>&1)
printf MARK
printf '%s\0' "$UID" "$(id -un)" "$(date +%s)" "$HOME" "${XDG_STATE_HOME-}" "$cluster"
printf '%s\0' "${SLURM_CLUSTERS-}" "${SBATCH_CLUSTERS-}"
printf MARK
"""


def quote(word: str) -> str:
    """On one line, and with no CR, which sbatch refuses."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escaped, os.fsencode(word))) + "'"


def _escaped(byte: int) -> str:
    is_plain = 32 <= byte < 127 and byte not in b"\\'"
    return chr(byte) if is_plain else f"\\x{byte:02x}"


def join(words: list[str]) -> str:
    return " ".join(map(quote, words))


def one_line(said: str) -> str:
    return "; ".join(line.strip() for line in said.splitlines() if line.strip())[:2000]


def for_slurm(original: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """An environment without the variables of an outer job or launcher, which sbatch would hand on to a new job."""
    outer = inheritance.without_callers(original)
    stale: tuple[bytes, ...] = ()
    if b"GPUD_NODES" in original:
        stale += (b"GPUD_NODE", b"NODE_RANK", b"PET_NNODES", b"PET_NODE_RANK", b"PET_MASTER_ADDR", b"MASTER_ADDR")
    if b"SLURM_JOB_ID" in original:
        stale += (b"SLURM_",)
    kept = (b"SLURM_CONF", b"SLURM_JWT")
    return {name: value for name, value in outer.items() if name.startswith(kept) or not name.startswith(stale)}


@dataclass(frozen=True)
class Result:
    status: int
    out: bytes
    said: str


class Shell:
    """Any thread may use it. Requests run one at a time."""

    def __init__(self, target: Target, environment: dict[bytes, bytes] | None = None) -> None:
        self._lock = threading.Lock()
        self.target, self._mark = target, os.urandom(16).hex().encode()
        self._chosen = targets.one_cluster(targets.clusters_in(target.slurm_args))
        opening = _OPENING.encode().replace(b"MARK", self._mark).replace(b"SCONTROL", self.slurm("scontrol").encode())
        # A login shell has the site's PATH and `module`. Here, the caller's environment has them already.
        program = "bash -l -s" if target.host else "bash -s"
        environment = for_slurm(linux.original_environment() if environment is None else environment)
        self.session = transport.Session(target, program, opening, self._mark, environment)
        facts = self.session.until(self._mark, time.monotonic() + target.timeout)
        uid, self.user, now, self.home, state, config, for_all, for_sbatch, _ = map(os.fsdecode, facts.split(b"\0"))
        if not (name := re.search(r"^ClusterName\s*= (\S+)", config, re.MULTILINE)):
            raise self.failure(config)
        self.uid, self.cluster = int(uid), name[1]
        self._clock_offset = int(now) - time.time()
        self._chosen = self._chosen or for_all  # sacct alone does not read SLURM_CLUSTERS
        self.sbatch_clusters = for_sbatch.split(",") if for_sbatch else []
        self.state = os.path.join(state if os.path.isabs(state) else f"{self.home}/.local/state", "gpud")
        self.receipts = f"{self.state}/slurm/{self.cluster}"

    def now(self) -> int:
        """The time by the login node's clock."""
        return int(time.time() + self._clock_offset)

    def slurm(self, program: str, *arguments: str) -> str:
        """The command line that has one of Slurm's programs act on this target's cluster."""
        choice = [f"--clusters={self._chosen}"] if self._chosen else []
        return join([program, *choice, *arguments])

    def failure(self, said: str) -> Refusal:
        name = self.target.name
        if "command not found" in said:
            hint = "check its host in targets.toml, and that a login shell there has sbatch on its PATH"
            return Refusal(f"cannot find Slurm on {name}: {one_line(said)}", hint)
        return connection.Down(f"cannot reach Slurm on {name}: {one_line(said)}", "see `scontrol ping` there")

    def run(self, script: str) -> Result:
        with self._lock:
            deadline = time.monotonic() + connection.REPLY_SECONDS + self.target.timeout
            try:
                self.session.write(os.fsencode(f"gpud_do {shlex.quote(script)}\n"), deadline)
                out = self.session.until(self._mark, deadline)
                status, _, said = readable(self.session.until(self._mark, deadline)).partition(" ")
            except BaseException:
                self.session.close()  # after a KeyboardInterrupt, the next request would get this one's output
                raise
        return Result(int(status), out, said)

    def must(self, script: str, what: str) -> None:
        """As `run`, but a failure is raised, with the words of the program that failed."""
        if (result := self.run(script)).status:
            hint = "those are its words; the cluster's manual or its admins can say more"
            raise Refusal(f"cannot {what} on {self.target.name}: {one_line(result.said)}", hint)

    def at_exit(self, script: str) -> None:
        """Have the shell run this when the connection ends, even if gpuctl is killed."""
        trap = shlex.quote(f"{{ {script}\n}} >/dev/null 2>&1")
        with self._lock:
            self.session.write(os.fsencode(f"trap {trap} EXIT\n"), time.monotonic() + self.target.timeout)
