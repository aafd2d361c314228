"""`gpud journal`: prints the stored state, or salvages it after damage."""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import Any

from gpuctl.protocol import mentions
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal
from gpud.core.state import codec, lifecycle, records
from gpud.core.state.apply import IllegalRecord, apply_record
from gpud.core.state.durable import Snapshot, State
from gpud.core.state.model import Demand, Kind, Process, Spec
from gpud.core.state.records import Ended, Queued, Record, Repaired, Resuming, Started, Suspended
from gpud.store import frames, recovery
from gpud.store.folder import Folder
from gpud.store.history import History


def _no_journal(folder: Folder) -> Refusal:
    return Refusal(f"cannot find a journal in {folder.path}", "name the daemon's folder with --state-dir")


def json_lines(folder: Folder) -> Iterator[str]:
    """The snapshot if there is one, then each record. It takes no lock, so the daemon may be running."""

    def line(data: dict[str, Any]) -> str:
        marked = json.dumps(data, default=readable, ensure_ascii=False)
        return json.dumps(json.loads(mentions.plain(marked)))

    # The journal is read first. If a snapshot is taken meanwhile, that covers all of it.
    data = folder.read(folder.journal)
    if data is None:
        raise _no_journal(folder)
    seq, snapshot = recovery.read_snapshot(folder)
    if folder.snapshot.exists():
        yield line({"seq": seq, "record": "snapshot", **codec.dump(snapshot)})
    for item in recovery.read_journal(folder, data, after=seq):
        if isinstance(item, frames.Frame):
            recovery.decode(folder.journal, item)
            for record in item.body:
                yield line({"seq": item.seq, "offset": item.offset, **record})


def repair(folder: Folder, now: float) -> list[str]:
    """Rewrite the journal with every record that can be read and still makes sense. Returns a report."""
    folder.lock()
    history = History(folder.history)
    try:
        return _Salvage(folder, now).run(*history.last_ids())
    finally:
        history.close()
        folder.unlock()


class _Salvage:
    def __init__(self, folder: Folder, now: float) -> None:
        self.folder, self.now = folder, now
        self.losses: list[str] = []
        self.kept: list[list[Record]] = []
        self.snapshot = Snapshot()
        self.state = State(self.snapshot)

    def run(self, last_job: int, last_event: int) -> list[str]:
        folder = self.folder
        data = folder.read(folder.journal)
        if data is None and not (folder.snapshot.exists() or folder.history.exists()):
            raise _no_journal(folder)
        try:
            base, snapshot = recovery.read_snapshot(folder)
            recovery.state_of(folder, snapshot)
        except Refusal as error:
            if error.code != "damaged":
                raise
            base, snapshot = 0, Snapshot()
            self.losses.append("the snapshot is damaged, and the jobs in it are lost")
        if not base:
            snapshot = replace(snapshot, next_event=last_event + 1)
        self.snapshot, self.state = snapshot, State(deepcopy(snapshot))
        if data is None:
            self.losses.append("the journal is missing")
        lost_frames = self._read(data or b"", base)
        if not self.losses:
            return [f"{folder.journal} is sound; nothing was changed"]

        # Each lost frame may have given out one id.
        self.kept.append([Repaired(self.now, max(self.state.next_job + lost_frames, last_job + 1))])
        needs_new_snapshot = not base and snapshot != Snapshot()
        report = [*self.losses, *self._write(base, snapshot if needs_new_snapshot else None)]
        report.append(f"salvaged {sum(map(len, self.kept)) - 1} records")
        report.append("a job whose start was lost runs on without a lease, and its GPU shows as busy")
        return report

    def _read(self, data: bytes, seq: int) -> int:
        """Keep what follows frame `seq`, and return how many frames are missing."""
        missing = 0
        for item in recovery.scan(self.folder.journal, data):
            if isinstance(item, frames.Gap):
                if not item.torn:
                    self.losses.append(f"{item.size} bytes at offset {item.offset} cannot be read")
                    missing += 1
            elif item.seq > seq:
                # An empty first frame has the number of the frame before it.
                expected = seq + 1 if item.body else seq
                if gone := item.seq - expected:
                    self.losses.append(f"frames {seq + 1} to {seq + gone} are lost")
                    missing += gone
                seq = item.seq
                self.kept.append([])
                for record in recovery.decode(self.folder.journal, item):
                    self._keep(record)
        return missing

    def _keep(self, record: Record) -> None:
        if isinstance(record, Started) and record.lease.holders:
            self._make_way(record)
        if isinstance(record, Resuming):
            self._clear_gpu(record.gpu.uuid, record.job, share=False, at=record.at)
        try:
            apply_record(self.state, record)
        except IllegalRecord as error:
            self.losses.append(f"dropped {error}")
        except recovery.NONSENSE as error:
            self.losses.append(f"dropped a {type(record).__name__} that makes no sense ({error!r})")
            self.state = State(deepcopy(self.snapshot))  # it may have been half applied
            for kept in chain.from_iterable(self.kept):
                apply_record(self.state, kept)
        else:
            self.kept[-1].append(record)

    def _make_way(self, started: Started) -> None:
        """A start may still be running, so it is kept even if what led up to it was lost."""
        lease = started.lease
        for gpu in lease.holds:
            job = self.state.jobs.get(started.job)
            self._clear_gpu(gpu.uuid, None, job.spec.demand.share if job else started.share, started.at)
        if started.job not in self.state.jobs:
            self.losses.append(f"job {started.job} keeps its lease, but its command is no longer known")
            kind: Kind = "run" if lease.command else "request"
            script: tuple[Process, ...] = () if lease.command else lease.holders
            demand = Demand(len(lease.holds), share=started.share)
            spec = Spec(started.key, kind, started.uid, str(started.uid), demand, lease.holders[0], script)
            self._keep(Queued(started.at, started.job, spec))

    def _clear_gpu(self, uuid: str, taker: int | None, share: bool, at: float) -> None:
        """A job has got this GPU, so those that seem to have it have ended, or been suspended."""
        for earlier in self.state.in_the_way(uuid, share):
            if earlier.id == taker:
                continue
            if lifecycle.is_moving(earlier):
                self.losses.append(f"that job {earlier.id} was suspended is lost")
                self._keep(Suspended(at, earlier.id))
            else:
                self.losses.append(f"the end of job {earlier.id} is lost")
                self._keep(
                    Ended(at, earlier.id, "lost", "its end was in a damaged part of the journal", cause="repair")
                )

    def _write(self, base: int, new_snapshot: Snapshot | None) -> Iterator[str]:
        folder, marker = self.folder, frames.new_marker()
        replaced = [folder.journal] if base else [folder.journal, folder.snapshot]
        for file in replaced:
            if (original := folder.read(file)) is not None:
                yield f"the original {file.name} is kept as {folder.set_aside(file.name + '.damaged', original)}"
        if new_snapshot:
            folder.replace(folder.snapshot, recovery.pack_snapshot(0, new_snapshot))
        elif not base:
            folder.snapshot.unlink(missing_ok=True)
        batches = [[], *filter(None, self.kept)]
        bodies = ([records.dump(record) for record in batch] for batch in batches)
        parts = (frames.frame(marker, seq, body) for seq, body in enumerate(bodies, start=base))
        folder.replace(folder.journal, frames.header(marker) + b"".join(parts))
