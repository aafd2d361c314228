"""A Slurm cluster as a backend. It answers in the shapes that a daemon gives."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from gpuctl.client import logfile
from gpuctl.client.backend import Backend, Change
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.client.notes import OnNote
from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import targets
from gpuctl.remote.slurm import nodes, records, sbatch, script, shapes
from gpuctl.remote.slurm.cluster import FIRST_POLL, Cluster
from gpuctl.remote.slurm.records import LIVE, WAITING, Record
from gpuctl.remote.slurm.shell import one_line, quote
from gpuctl.remote.targets import Target

_INSTEAD = {
    "retry": "submit it again",
    "last": "give the job's id, which `gpuctl ls --mine` shows",
    "payload": "`scontrol write batch_script ID -` there prints a live job's script",
    "suspend": "Slurm cannot free a running job's GPU; let the job save its work, and cancel it",
    "resume": "gpuctl suspends no job there; an admin undoes Slurm's own suspension with `scontrol resume`",
    "drain": "an admin uses `scontrol update NodeName=NAME State=DRAIN` there",
    "reserve": "see its reservations with `scontrol show reservation` there; only Slurm's admins make them",
    "limits": "use `sacctmgr show assoc` and `sshare` there",
}
_READ = """f={path}
[ -e "$f" ] || exit 0
[ -f "$f" ] || {{ echo 'it is not a regular file' >&2; exit 1; }}
[ -r "$f" ] || {{ echo 'Permission denied' >&2; exit 1; }}
set -- $(stat -L -c '%i %s' "$f")
at={at}
if [ "$1" != {inode} ] || [ "$2" -lt $at ]; then at={start}; fi
echo "$1 $2 $((at = at < 0 ? 0 : at))"
tail -c +$((at + 1)) "$f" | head -c {block}"""


class SlurmBackend(Backend):
    def __init__(self, target: Target) -> None:
        self.target = target.name
        self.cluster = Cluster(target)

    def unsupported(self, verb: str) -> Refusal:
        return Refusal(
            f"cannot do that on {self.target}: it is Slurm", _INSTEAD.get(verb, "use `sacct` there"), "usage"
        )

    def submit(self, request: JobRequest, on_note: OnNote) -> list[JobRef]:
        with self._cluster_for(request) as cluster:
            return [sbatch.submit(sbatch.prepare(cluster, request, on_note), on_note)]

    def dry_run(self, request: JobRequest, on_note: OnNote) -> str:
        with self._cluster_for(request) as cluster:
            return sbatch.prepare(cluster, request, on_note).script

    @contextmanager
    def _cluster_for(self, request: JobRequest) -> Iterator[Cluster]:
        """On this machine sbatch hands the caller's environment to the job, so each job needs a shell that has it."""
        if self.cluster.target.host:
            yield self.cluster
        else:
            with closing(Cluster(self.cluster.target, request.environment)) as own:
                yield own

    def ls(
        self,
        *,
        mine: bool = False,
        user: str | None = None,
        limit: int | None = None,
        after: int = 0,
        skip: int | None = None,
        begun: bool = False,
        fresh: bool = True,
    ) -> replies.Listing:
        """squeue gives the whole queue at once, so there is no second page."""
        if begun:
            raise self.unsupported("history")
        shell, filters = self.cluster.shell, []
        if shell.target.partition:
            filters.append(f"--partition={shell.target.partition}")
        if mine or user:
            filters.append(f"--user={user or shell.uid}")
        parts: dict[int, list[Record]] = {}
        for record in records.queue(shell, *filters):
            parts.setdefault(record.job, []).append(record)
        jobs = [
            shapes.sweep(shell, some, {}, whole=False) if some[0].tasks else shapes.job(shell, some[0], {})
            for some in parts.values()
        ]
        waiting = [job for job in jobs if not job["started"]][skip:]
        shown = waiting[:limit]
        groups = nodes.groups(shell)
        return {
            "jobs": [job for job in jobs if job["started"]] + shown,
            "more": len(waiting) - len(shown),
            "after": 0,
            "gpus": [gpu for group in groups for gpu in nodes.gpus(group, self.cluster.name)],
            "nodes": list(map(nodes.table_row, groups)),
            "now": time.time(),
            "warnings": self._warnings(has_gpus=bool(groups)),
            "reservations": [],
            "lapses": [],
            "notes": [],
        }

    def _warnings(self, has_gpus: bool) -> list[str]:
        shell, warnings = self.cluster.shell, []
        if not has_gpus:
            advice = "; check the partition's name" if shell.target.partition else ""
            warnings.append(f"Slurm lists no GPU{advice}")
        named = targets.clusters_in(shell.target.slurm_args) or shell.sbatch_clusters
        if named and named != [shell.cluster]:
            warnings.append(f"this is only the cluster {shell.cluster}; see another with --on {self.target}+NAME")
        return warnings

    def show(self, ref: JobRef, *, events: bool = True, wait: float = 0) -> replies.Shown:
        if wait:
            time.sleep(FIRST_POLL)
        return {"job": self.cluster.job(ref, waiting=wait > 0), "now": time.time()}

    def read_log(self, path: bytes, inode: int | None, at: int, tail: int | None) -> replies.LogBlock | None:
        start = "0" if tail is None else f"""$(($2 - $(tail -n {tail} "$f" | wc -c)))"""
        request = _READ.format(path=quote(os.fsdecode(path)), at=at, inode=inode, start=start, block=logfile.BLOCK)
        result = self.cluster.shell.run(request)
        if result.status:
            raise logfile.unreadable(path, one_line(result.said))
        if not result.out:
            return None
        head, _, data = result.out.partition(b"\n")
        if not re.fullmatch(rb"\d+ \d+ \d+", head):
            raise logfile.unreadable(path, one_line(result.said) or "stat did not give its size")
        inode, size, at = map(int, head.split())
        return {"inode": inode, "size": size, "at": at, "data": data}

    def cancel(self, ref: JobRef, *, force: bool = False) -> replies.Cancelled:
        job = self.cluster.job(ref)
        was_live = job["state"] in LIVE
        if was_live:
            self._scancel([script.slurm_id(ref)], force and job["state"] not in WAITING)
            self.cluster.forget(ref.job)
        return {
            "job": ref.job,
            "ref": str(JobRef(ref.job, ref.task, self.target)),
            "was_live": was_live,
            "state": job["state"],
            "outcome": None,
            "reason": job["reason"],
            "kind": job["kind"],
            "kept": True,
        }

    def cancel_mine(
        self, ids: list[int], *, queued: bool, force: bool, of_anyone: bool = False
    ) -> replies.CancelledMine:
        only = ["--state=PENDING"] if queued else []
        self._scancel([*only, *map(str, ids)], force)
        return {"jobs": ids, "kept": True}

    def _scancel(self, arguments: list[str], force: bool) -> None:
        shell = self.cluster.shell
        # scancel says what it could not do, and may exit with 0 all the same.
        command = shell.slurm("scancel", "--quiet", *arguments)
        checked = f'said=$({command} 2>&1) && [ -z "$said" ] || {{ echo "$said" >&2; exit 1; }}'
        shell.must('unset "${!SCANCEL_@}"; ' + checked, "cancel it")
        if force:  # this fails for a job that the first request has ended already
            shell.run(shell.slurm("scancel", "--quiet", "--full", "--signal=KILL", *arguments))

    def update(self, ref: JobRef, change: Change) -> None:
        if change.priority is not None:
            raise script.cannot("--priority", "use `scontrol update Nice=N` there")
        if change.work:
            raise script.cannot("that change", "use `scontrol update JobId=ID` there")
        if change.keep is not None:
            raise script.cannot("--keep", "Slurm reclaims no idle job")
        if change.time == 0 or (change.time is None and change.held is None):
            raise Refusal("cannot update it: no change was named", "give a --time above 0, --hold or --unhold", "usage")
        shell, id, job = self.cluster.shell, script.slurm_id(ref), self.cluster.job(ref)
        if job["ended"] or (change.held and job["started"] and not job["tasks"]):
            why = "it has ended" if job["ended"] else "it is running already"
            name = JobRef(ref.job, ref.task, self.target)
            raise Refusal(f"cannot update job {name}: {why}", "see it with `gpuctl show`")
        if change.time:
            limit = f"TimeLimit={math.ceil(change.time / 60)}"
            shell.must(shell.slurm("scontrol", "update", f"JobId={id}", limit), "update it")
        if change.held is not None:
            shell.must(shell.slurm("scontrol", "hold" if change.held else "release", id), "update it")
        self.cluster.forget(ref.job)
