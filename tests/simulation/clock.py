"""Simulated time, an event loop that runs on it, and the record of what happened."""

import asyncio
import heapq
import itertools
import zlib
from collections import Counter, deque

TURN = 0.0001  # what one callback of the daemon takes


class Crash(SystemExit):
    """The daemon dies here and now. asyncio lets a SystemExit through."""


class Agenda:
    def __init__(self):
        self.now = 0.0
        self._due, self._order = [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + max(0, seconds), next(self._order), action, arguments))

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)


class Trace:
    def __init__(self, agenda):
        self._agenda = agenda
        self.events = 0
        self.digest = 0
        self.last = deque(maxlen=120)
        self.reached = Counter()

    def event(self, kind, detail=""):
        line = f"{self._agenda.now:9.4f}  {kind}  {detail}"
        self.events += 1
        self.reached[kind] += 1
        self.digest = zlib.crc32(line.encode(), self.digest)
        self.last.append(line)


class Loop(asyncio.AbstractEventLoop):
    """One for each life of the daemon. As in asyncio's own, callbacks run in the order in which they became ready."""

    def __init__(self, agenda, rng):
        self._agenda, self._rng = agenda, rng
        self._tasks = {}
        self._on_error = None
        self.dead = False
        self.signals, self.readers = {}, {}

    def time(self):
        return self._agenda.now

    def get_debug(self):
        return False

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._agenda.after(TURN, self._run, handle)
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._agenda.after(delay, self._agenda.after, TURN, self._run, handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self.time(), callback, *arguments, context=context)

    def _run(self, handle):
        if not (self.dead or handle.cancelled()):
            asyncio._set_running_loop(self)
            try:
                handle._run()
            finally:
                asyncio._set_running_loop(None)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **_):
        task = asyncio.Task(coroutine, loop=self)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def in_thread(self, call):
        """The call happens at one moment, and now and then that or its result is long in coming."""
        result = self.create_future()

        def lag():
            return self._rng.uniform(0, 1.5 if self._rng.random() < 0.03 else 0.005)

        def finish(how, value):
            if not result.done():
                how(value)

        def work():
            try:
                self.call_later(lag(), finish, result.set_result, call())
            except Exception as error:
                self.call_later(lag(), finish, result.set_exception, error)

        self.call_later(lag(), work)
        return result

    def add_reader(self, source, callback, *arguments):
        self.remove_reader(source)
        self.readers[source] = asyncio.Handle(callback, arguments, self)

    def remove_reader(self, source):
        if handle := self.readers.pop(source, None):
            handle.cancel()

    def readable(self, source):
        if handle := self.readers.get(source):
            self._agenda.after(TURN, self._run, handle)

    async def sock_recv(self, sock, _):
        return await sock.receive()

    def add_signal_handler(self, number, callback):
        self.signals[number] = callback

    def set_exception_handler(self, handler):
        self._on_error = handler

    def call_exception_handler(self, context):
        # A report from a finalizer comes when the garbage collector likes, which no seed decides.
        if not self.dead and "handle" in context:
            self._on_error(self, context)

    def die(self):
        """Unwinds the coroutines now, rather than whenever they are collected."""
        self.dead = True
        for task in self._tasks:
            task.get_coro().close()
