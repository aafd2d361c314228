"""When the daemon could not act, through no fault of its own. A deadline then counts from the end of that."""

import math
from contextlib import contextmanager

SLOW = 0.1  # seconds, for a reading or a thread


class Delays:
    def __init__(self, world):
        self._world = world
        self._last = -math.inf
        self._could_not_write = False
        self._waits = []  # when each one that is under way began

    def note(self):
        self._last = self._world.agenda.now

    @contextmanager
    def waiting(self):
        """For the driver, the directory of accounts, or a look at a job's processes."""
        began = self._world.agenda.now
        self._waits.append(began)
        try:
            yield
        finally:
            self._waits.remove(began)
            if self._world.agenda.now > began + SLOW:
                self.note()

    def last(self):
        """The last moment at which the daemon was away, could not write, or was kept waiting."""
        world, daemon = self._world, self._world.host.daemon
        is_kept_waiting = self._waits and world.agenda.now > self._waits[0] + SLOW
        cannot_write = daemon is not None and bool(daemon.table.unwritable)
        # A disk that was full at the last look was so until this one, since its recovery is a step of the daemon's.
        if daemon is None or cannot_write or self._could_not_write or is_kept_waiting:
            self.note()
        self._could_not_write = cannot_write
        return self._last
