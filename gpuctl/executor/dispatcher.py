"""Takes an Executor's calls to the daemon, and brings their outcomes back.

A call is in the backlog while `max_workers` holds it back, and then live until its future is settled. One thread runs
while any is live. The lock is held from a request that makes or cancels a job until the tables say so too, so that
thread never acts on news of a job before it is known whose it is. Futures' callbacks run without the lock.
"""

import threading
from dataclasses import dataclass
from typing import Any

from gpuctl import terminal
from gpuctl.api import Job
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.client.notes import Note
from gpuctl.errors import Error, JobFailed, translated
from gpuctl.executor import calls
from gpuctl.executor.future import JobFuture, settle
from gpuctl.executor.guard import Guard, cancel_jobs_in
from gpuctl.executor.news import NewsReader
from gpuctl.executor.patience import PatientBackend, cancel_all
from gpuctl.protocol.wire import Refusal


@dataclass(frozen=True)
class _Call:
    future: JobFuture[Any]
    path: str


class Dispatcher:
    def __init__(self, max_workers: int | None) -> None:
        self._max_workers = max_workers
        self._told: set[str] = set()
        self._backend = PatientBackend(lambda text: self._tell(Note(text)))
        self._news = NewsReader(self._backend)
        self._lock = threading.Condition()
        self._backlog: dict[JobFuture[Any], tuple[_Call, JobRequest]] = {}
        self._live: dict[int, _Call] = {}
        self._files: tuple[calls.Folder, Guard] | None = None
        self._is_watching = False
        self._is_closed = False
        # Where there is no daemon at all, say so at once.
        self._backend.is_patient = False
        self._news.begin()
        self._backend.is_patient = True

    @property
    def unfinished(self) -> int:
        return len(self._backlog) + len(self._live)

    def submit(self, pickled_call: bytes, request: JobRequest) -> JobFuture[Any]:
        """`request` gets its command here."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._files is None:
                folder = calls.Folder()
                self._files = folder, Guard(folder.path)
            call = _Call(JobFuture(self.withdraw), self._files[0].add(pickled_call))
            request.command = calls.command(call.path)
            if self._backlog or not self._has_room():
                self._backlog[call.future] = call, request
            else:
                self._queue(call, request)
            return call.future

    def withdraw(self, futures: list[JobFuture[Any]] | None = None) -> None:
        """Cancel those that have not started. None stands for all."""
        with self._lock, translated():
            if futures is None:
                futures = [*self._backlog, *(call.future for call in self._live.values())]
            ids = [future.job.id for future in futures if future.job and not (future.running() or future.done())]
            cancelled = cancel_all(self._backend, ids, only_queued=True)
            withdrawn = [self._live.pop(id) for id in cancelled if id in self._live]
            withdrawn += [self._backlog.pop(future)[0] for future in futures if future in self._backlog]
            for call in withdrawn:
                call.future.is_withdrawn = True
        for call in withdrawn:
            calls.discard(call.path)
            call.future.cancel()
            call.future.set_running_or_notify_cancel()  # only this wakes `wait` and `as_completed`
        self._move_on()

    def close(self) -> None:
        """Take no more calls, and clean up after the last."""
        with self._lock:
            self._is_closed = True
            self._clean_up_if_done()

    def wait(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self.unfinished)
            self._clean_up_if_done()

    def abort(self) -> None:
        """Cancel every job, running or not, and wait until they have ended."""
        self._backend.is_patient = False
        with self._lock:
            self._is_closed = True
            files = self._files
        if files is None:
            return
        try:
            self.withdraw()
            with translated():
                cancel_jobs_in(self._backend, {files[0].path})
        except Error as error:
            terminal.say(f"{error.message}; the jobs will be cancelled when it is back")
            self._give_up(error)
        self.wait()

    def _tell(self, note: Note) -> None:
        """What holds for one job mostly holds for all, so each thing is said once."""
        if note.text not in self._told:
            self._told.add(note.text)
            terminal.show_note(note)

    def _has_room(self) -> bool:
        return self._max_workers is None or len(self._live) < self._max_workers

    def _queue(self, call: _Call, request: JobRequest) -> None:
        try:
            with translated():
                (ref,) = self._backend.submit(request, self._tell)
        except BaseException:
            calls.discard(call.path)  # if Ctrl-C came too late to keep the job from being queued, it now does nothing
            raise
        call.future.job = Job(ref.job)
        if not self._is_watching:
            threading.Thread(target=self._watch, name="gpuctl-executor", daemon=True).start()
            self._is_watching = True
        self._live[ref.job] = call

    def _move_on(self) -> None:
        """After calls have left: give their room to the backlog."""
        refused = []
        with self._lock:
            while self._backlog and self._has_room():
                call, request = self._backlog.pop(next(iter(self._backlog)))
                try:
                    self._queue(call, request)
                except Error as error:
                    call.future.set_running_or_notify_cancel()
                    refused.append((call.future, error))
        for future, refusal in refused:
            future.set_exception(refusal)
        with self._lock:
            self._clean_up_if_done()
            self._lock.notify_all()

    def _clean_up_if_done(self) -> None:
        if self._is_closed and self._files and not self.unfinished:
            (folder, guard), self._files = self._files, None
            folder.remove()
            guard.dismiss()

    def _watch(self) -> None:
        try:
            with translated():
                while self._goes_on_watching():
                    news = self._news.wait(self._live_ids)
                    self._mark_running(news.started)
                    for id in news.ended:
                        self._finish(id)
        except BaseException as error:  # nobody else would ever settle the futures
            self._give_up(error)

    def _goes_on_watching(self) -> bool:
        with self._lock:
            self._is_watching = bool(self._live)
            return self._is_watching

    def _live_ids(self) -> list[int]:
        with self._lock:
            return list(self._live)

    def _mark_running(self, ids: list[int]) -> None:
        with self._lock:
            for id in ids:
                if (call := self._live.get(id)) and not call.future.running():
                    call.future.set_running_or_notify_cancel()

    def _finish(self, id: int) -> None:
        with self._lock:
            call = self._live.get(id)
            self._mark_running([id])  # so that nothing withdraws it from here on
        if call is None:
            return
        try:
            settle(call.future, self._backend.job(JobRef(id)), calls.outcome(call.path))
        except Refusal as refusal:
            if refusal.code != "unknown":
                raise
            hint = "ask an admin whether its state was removed or repaired"
            call.future.set_exception(JobFailed(f"job {id} was lost: gpud no longer knows it", hint))
        calls.discard(call.path)
        with self._lock:
            self._live.pop(id, None)
        self._move_on()

    def _give_up(self, error: BaseException) -> None:
        """The daemon is out of reach. Fail every future, and leave the jobs and the folder to the guard."""
        with self._lock:
            self._is_closed = True
            if self._files:
                self._files[1].set_off()
            futures = [*self._backlog, *(call.future for call in self._live.values())]
            self._files, self._backlog, self._live = None, {}, {}
        for future in futures:
            if not future.done():
                future.set_exception(error)
        with self._lock:
            self._lock.notify_all()
