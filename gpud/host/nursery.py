"""The process that forks keepers. A new Python for each would cost several times all the rest of a job's start.

It is root, and only passes descriptors on, so no keeper inherits a byte of another user's order.
It ends with its socket.
"""

import _signal
import _socket
import gc
import os
import pwd

RECEIPT = 3  # the descriptor at which a keeper finds it


def fork_on_request() -> None:
    """Returns only in a child. That has the order as stdin, and has written its pid to its stderr."""
    daemon = _socket.socket(fileno=os.dup(0))
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    try:
        pwd.getpwuid(0)  # so that each child need not load the modules that do this
    except KeyError:
        pass
    gc.freeze()
    while (request := daemon.recvmsg(1, _socket.CMSG_SPACE(3 * 4)))[0]:
        fds = [fd for _, _, data in request[1] for fd in memoryview(data).cast("i")]
        try:
            if os.fork() == 0:
                daemon.close()
                _settle(*fds)
                return
        except OSError as error:
            os.write(fds[1], b"0\ncannot start its keeper: %s" % str(error.strerror).encode())
        for fd in fds:
            os.close(fd)
    os._exit(0)


def _settle(order: int, complaints: int, receipt: int | None = None) -> None:
    os.setsid()
    for fd, target in ((order, 0), (complaints, 2), (receipt, RECEIPT)):
        if fd is not None:
            os.dup2(fd, target, inheritable=target != RECEIPT)
            os.close(fd)
    try:
        os.write(2, b"%d\n" % os.getpid())
    except OSError:
        os._exit(0)  # the daemon has gone
