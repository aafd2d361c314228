"""Stands between a Jupyter front end and the real kernel. It runs in the kernel's Python, and stands alone.

A front end gives up on a kernel that does not answer, and a job may wait for hours. So the relay takes the kernel's
ports at once, and answers in its place until it is there. From then on it passes each message on unchanged, except
that cells go one at a time, each when the supervisor has seen that the job has its GPU. Why a cell waits is written
below it, as its own output. supervisor.py lists the events that the two exchange.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import socket
import sys
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import zmq  # type: ignore[import-not-found, unused-ignore]
from jupyter_client import protocol_version  # type: ignore[import-not-found, unused-ignore]
from jupyter_client.session import Session  # type: ignore[import-not-found, unused-ignore]

NO_GPU_MARK = "# no gpu"  # the first line of a cell that need not wait for a suspended job's GPU
FLUSH_MILLISECONDS = 500
MAX_UNSENT = 100_000  # messages of output, for a front end that is slow to read
MAX_DEFERRED = 10_000  # requests that only the real kernel can answer; some front ends poll with them for ever
_TWO_WAY = ("shell", "control", "stdin")


class Request:
    """A message from the front end."""

    def __init__(self, channel: str, frames: list[bytes], session: Any) -> None:
        self.channel, self.frames = channel, frames
        self.sender, rest = session.feed_identities(frames)
        message = session.deserialize(rest)
        self.header, self.content = message["header"], message["content"]
        self.type: str = self.header["msg_type"]
        self.is_for_subshell = bool(self.header.get("subshell_id"))
        is_code = self.type == "execute_request" and isinstance(self.content.get("code"), str)
        self.is_cell = is_code and channel == "shell" and not self.is_for_subshell
        self.is_silent = bool(self.content.get("silent"))
        self.told = ""  # why it waits, as it was last told

    @property
    def needs_gpu(self) -> bool:
        """Front ends run silent code for their own ends, which must not wake a job or restart its idle clock."""
        first_line = self.content["code"].lstrip().partition("\n")[0]
        return not self.is_silent and first_line.strip().lower() != NO_GPU_MARK

    @property
    def stops_on_error(self) -> bool:
        return not self.is_silent and bool(self.content.get("stop_on_error", True))


def _address(connection: dict[str, Any], channel: str) -> str:
    separator = ":" if connection["transport"] == "tcp" else "-"
    return f"{connection['transport']}://{connection['ip']}{separator}{connection[channel + '_port']}"


def _drain(zmq_socket: Any, copy: bool = True) -> list[Any]:
    """What has arrived, up to a limit that keeps a flood from starving the other sockets."""
    messages: list[Any] = []
    with suppress(zmq.Again):
        while len(messages) < 1000:
            messages.append(zmq_socket.recv_multipart(zmq.NOBLOCK, copy=copy))
    return messages


class FrontEnd:
    """The sockets that a kernel listens on, and the messages that the relay sends in the kernel's name."""

    def __init__(self, context: Any, connection: dict[str, Any], session: Any) -> None:
        self._session = session
        self.sockets = {channel: context.socket(zmq.ROUTER) for channel in (*_TWO_WAY, "hb")}
        for router in self.sockets.values():
            router.router_handover = 1  # a client that reconnects keeps its identity
        self.sockets["iopub"] = context.socket(zmq.XPUB)
        self.sockets["iopub"].xpub_verbose = 1
        self.sockets["iopub"].sndhwm = MAX_UNSENT
        for channel, each in self.sockets.items():
            each.linger = FLUSH_MILLISECONDS
            if connection.get("curve_secretkey"):
                each.curve_secretkey = connection["curve_secretkey"].encode()
                each.curve_publickey = connection["curve_publickey"].encode()
                each.curve_server = True
            each.bind(_address(connection, channel))

    def requests(self, channel: str) -> list[Request]:
        found = []
        for frames in _drain(self.sockets[channel]):
            try:
                found.append(Request(channel, frames, self._session))
            except (ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
                print(f"gpuctl: ignoring a message to the kernel: {error}", file=sys.stderr)
        return found

    def greet(self) -> None:
        """Answer heartbeats, and welcome those who have subscribed to the output."""
        for frames in _drain(self.sockets["hb"]):
            self.sockets["hb"].send_multipart(frames)
        for subscription, *_ in _drain(self.sockets["iopub"]):
            if subscription.startswith(b"\x01"):
                topic = subscription[1:]
                content = {"subscription": topic.decode(errors="replace")}
                self._session.send(self.sockets["iopub"], "iopub_welcome", content, ident=topic or None)

    def publish(self, request: Request, kind: str, content: dict[str, Any]) -> None:
        self._session.send(self.sockets["iopub"], kind, content, parent=request.header, ident=kind.encode())

    def show_busy(self, request: Request) -> None:
        self.publish(request, "status", {"execution_state": "busy"})

    def say(self, cell: Request, text: str) -> None:
        self.show_busy(cell)
        self.publish(cell, "stream", {"name": "stderr", "text": f"gpuctl: {text}\n"})

    def answer(self, request: Request, content: dict[str, Any]) -> None:
        self.show_busy(request)
        kind = request.type.replace("_request", "_reply")
        reply = {"status": "ok", **content}
        self._session.send(self.sockets[request.channel], kind, reply, parent=request.header, ident=request.sender)
        self.publish(request, "status", {"execution_state": "idle"})


def _stand_in_answer(request: Request) -> dict[str, Any] | None:
    """What a kernel that has run nothing would say. None for a request that has to wait for the real one."""
    if request.type == "kernel_info_request":
        return {
            "protocol_version": protocol_version,
            "implementation": "ipython",
            "implementation_version": "",
            "banner": f"Python {platform.python_version()}, as a job of gpud\n",
            "help_links": [],
            "supported_features": ["debugger"] if find_spec("debugpy") else [],
            "language_info": {  # a notebook saves this, so it is as ipykernel has it
                "name": "python",
                "version": platform.python_version(),
                "mimetype": "text/x-python",
                "codemirror_mode": {"name": "ipython", "version": 3},
                "pygments_lexer": "ipython3",
                "nbconvert_exporter": "python",
                "file_extension": ".py",
            },
        }
    cursor = request.content.get("cursor_pos", 0)
    answers: dict[str, dict[str, Any]] = {
        "comm_info_request": {"comms": {}},
        "complete_request": {"matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}},
        "history_request": {"history": []},
        "inspect_request": {"found": False, "data": {}, "metadata": {}},
        "is_complete_request": {"status": "unknown"},
    }
    return answers.get(request.type)


class Kernel:
    """The sockets to the real kernel. It is up once it has answered, and its output is known to arrive."""

    def __init__(self, context: Any, connection: dict[str, Any], session: Any) -> None:
        self._connection, self._session = connection, session
        self.sockets = {channel: context.socket(zmq.DEALER) for channel in _TWO_WAY}
        for dealer in self.sockets.values():
            dealer.identity = session.bsession  # the kernel asks for input from the identity that sent the cell
        self.sockets["iopub"] = context.socket(zmq.SUB)
        self.sockets["iopub"].subscribe(b"")
        for each in self.sockets.values():
            each.linger, each.reconnect_ivl, each.sndhwm, each.rcvhwm = 0, 20, 0, MAX_UNSENT
        self.info: dict[str, Any] | None = None  # its `kernel_info_reply`, once it is up
        self.has_published = False

    def connect(self) -> None:
        for channel, each in self.sockets.items():
            each.connect(_address(self._connection, channel))
        self.probe()

    def probe(self) -> None:
        self._session.send(self.sockets["shell"], "kernel_info_request", {})

    def send(self, request: Request) -> None:
        self.sockets[request.channel].send_multipart(request.frames)

    def read(self, frames: list[bytes]) -> Any:
        return self._session.deserialize(self._session.feed_identities(frames)[1])


class Relay:
    def __init__(self, front_end: FrontEnd, kernel: Kernel, supervisor: socket.socket) -> None:
        self._front_end, self._kernel, self._supervisor = front_end, kernel, supervisor
        self._unread = b""  # from the supervisor
        self._stands_in = False  # the job has had to wait, or was refused
        self._reason = ""  # why the job has yet to start
        self._ending: list[str] = []  # why there is no job, and what to do
        self._notes: list[str] = []  # for the next cell
        self._deferred: deque[Request] = deque(maxlen=MAX_DEFERRED)
        self._cells: deque[Request] = deque()  # the first is the present one
        self._stage = ""  # of the present cell: "", "asked" or "sent"
        self._number = 0  # of the present cell, or the last
        self._execution_count = 0

    def run(self) -> None:
        """Until the supervisor has gone."""
        poller = zmq.Poller()
        for each in (*self._front_end.sockets.values(), *self._kernel.sockets.values(), self._supervisor.fileno()):
            poller.register(each, zmq.POLLIN)
        while True:
            ready = dict(poller.poll())
            self._front_end.greet()
            self._pass_output()
            self._take_requests()
            if self._supervisor.fileno() in ready and not self._take_events():
                self._pass_output()
                return
            self._advance()

    def _tell(self, event: str, **fields: object) -> None:
        with suppress(OSError):  # it has gone, which the next read shows
            self._supervisor.sendall(json.dumps({"event": event, **fields}).encode() + b"\n")

    @property
    def _is_up(self) -> bool:
        return self._kernel.info is not None and not self._ending

    # From the real kernel

    def _pass_output(self) -> None:
        for channel in ("iopub", "stdin", "control"):
            for frames in _drain(self._kernel.sockets[channel], copy=False):
                self._kernel.has_published = self._kernel.has_published or channel == "iopub"
                self._front_end.sockets[channel].send_multipart(frames, copy=False)
        for frames in _drain(self._kernel.sockets["shell"]):
            reply = self._kernel.read(frames)
            if self._kernel.info is None:
                self._on_probe_answered(reply["content"])
                continue
            self._front_end.sockets["shell"].send_multipart(frames)
            if self._stage == "sent" and reply["parent_header"].get("msg_id") == self._cells[0].header["msg_id"]:
                self._execution_count = reply["content"].get("execution_count", self._execution_count)
                self._finish_cell(has_failed=reply["content"].get("status") == "error")

    def _on_probe_answered(self, info: dict[str, Any]) -> None:
        if self._kernel.has_published:
            self._kernel.info = info
            self._reconsider_deferred()
        else:
            self._kernel.probe()

    # From the front end

    def _take_requests(self) -> None:
        for frames in _drain(self._front_end.sockets["stdin"]):
            self._kernel.sockets["stdin"].send_multipart(frames)
        for request in self._front_end.requests("shell") + self._front_end.requests("control"):
            self._on_request(request)

    def _on_request(self, request: Request) -> None:
        if request.is_cell:
            self._cells.append(request)
        elif request.type == "interrupt_request":
            self._interrupt()
            self._front_end.answer(request, {})
        elif self._is_up:
            self._pass_on(request)
        elif request.type == "shutdown_request":
            self._front_end.answer(request, {"restart": bool(request.content.get("restart"))})
            self._tell("shutdown")
        elif self._stands_in and (content := _stand_in_answer(request)) is not None:
            self._answer(request, content)
        else:
            self._deferred.append(request)

    def _pass_on(self, request: Request) -> None:
        """Front ends test for life with `kernel_info_request`, which a suspended kernel may be too frozen to answer."""
        is_behind_cell = request.channel == "shell" and self._stage == "sent"
        if request.type == "kernel_info_request" and self._kernel.info and not is_behind_cell:
            self._answer(request, self._kernel.info)
        else:
            self._kernel.send(request)

    def _answer(self, request: Request, content: dict[str, Any]) -> None:
        self._front_end.answer(request, content)
        if self._cells and self._cells[0].told:
            self._front_end.show_busy(self._cells[0])  # a front end shows the last status that it saw

    def _reconsider_deferred(self) -> None:
        for _ in range(len(self._deferred)):
            self._on_request(self._deferred.popleft())

    def _interrupt(self) -> None:
        """A cell that waits is called off. The job keeps its place in the queue."""
        if self._cells and self._stage != "sent":
            while len(self._cells) > 1 and self._cells[0].is_silent:
                self._abort(self._cells.popleft())
            lines = ["gpuctl: the cell was interrupted while it waited, and has not run"]
            if self._is_up:
                lines.append(f"hint: a cell whose first line is `{NO_GPU_MARK}` does not wait for the GPU")
            self._fail_cell("KeyboardInterrupt", lines)
        elif self._is_up:
            self._tell("interrupt")

    # From the supervisor

    def _take_events(self) -> bool:
        """False if it has gone."""
        try:
            data = self._supervisor.recv(1 << 16)
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._on_event(json.loads(line))
        return bool(data)

    def _on_event(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "interrupt":
            self._interrupt()
        elif kind == "note":
            self._notes.append(event["text"])
        elif kind == "granted":
            self._reason = ""
            self._end_wait(event["text"])
            self._kernel.connect()
        elif kind == "running":
            self._on_running(event["number"], event["text"])
        elif kind == "waiting" and self._is_up:
            if self._stage:
                self._explain_wait(event["text"])
        else:
            if kind == "waiting":
                self._reason = event["text"]
            else:
                self._ending = [f"gpuctl: {event['text']}", f"hint: {event['hint']}"]
            self._stands_in = True
            self._reconsider_deferred()

    def _on_running(self, number: int, text: str) -> None:
        if number != self._number or not self._stage:
            return  # it is for a cell that has ended since
        self._end_wait(text)
        if self._stage == "asked":
            self._send_cell()

    # The cells

    def _advance(self) -> None:
        while self._ending and self._cells:
            self._fail_cell("GpudError", self._ending)
        if self._is_up and self._cells and not self._stage:
            self._stage, self._number = "asked", self._number + 1
            self._tell("cell", number=self._number, waits=self._cells[0].needs_gpu)
            if not self._cells[0].needs_gpu:
                self._send_cell()
        self._say_notes()
        if self._reason:
            self._explain_wait(self._reason)

    def _shown_cell(self) -> Request | None:
        """The first one whose output the user sees."""
        return next((cell for cell in self._cells if not cell.is_silent), None)

    def _say_notes(self) -> None:
        if cell := self._shown_cell():
            while self._notes:
                self._front_end.say(cell, self._notes.pop(0))

    def _explain_wait(self, reason: str) -> None:
        cell = self._shown_cell()
        if cell and cell.told != reason:
            cell.told = reason
            self._front_end.say(cell, reason)

    def _end_wait(self, text: str) -> None:
        cell = self._shown_cell()
        if cell and cell.told and text:
            cell.told = ""
            self._front_end.say(cell, text)

    def _send_cell(self) -> None:
        self._say_notes()
        self._stage = "sent"
        self._kernel.send(self._cells[0])

    def _fail_cell(self, name: str, lines: list[str]) -> None:
        cell = self._cells[0]
        error = {"ename": name, "evalue": lines[0], "traceback": lines}
        if not cell.is_silent:
            self._front_end.show_busy(cell)
            self._front_end.publish(cell, "error", error)
        self._front_end.answer(cell, {"status": "error", "execution_count": self._execution_count, **error})
        self._finish_cell(has_failed=True)

    def _finish_cell(self, has_failed: bool) -> None:
        """After an error the cells behind are dropped, as the real kernel would do if it had them."""
        cell, self._stage = self._cells.popleft(), ""
        self._tell("no-cell")
        while has_failed and cell.stops_on_error and self._cells:
            self._abort(self._cells.popleft())

    def _abort(self, cell: Request) -> None:
        self._front_end.answer(cell, {"status": "aborted", "execution_count": self._execution_count})


def _load(path: str) -> dict[str, Any]:
    with open(path, encoding="utf-8") as file:
        connection: dict[str, Any] = json.load(file)
    return connection


def main(connection_file: str, inner_file: str, fd: str) -> None:
    outer = _load(connection_file)
    session = Session(key=outer.get("key", "").encode(), signature_scheme=outer.get("signature_scheme", "hmac-sha256"))
    context = zmq.Context()
    try:
        front_end, kernel = FrontEnd(context, outer, session), Kernel(context, _load(inner_file), session)
        Relay(front_end, kernel, socket.socket(fileno=int(fd))).run()
    except zmq.ZMQError as error:
        sys.exit(f"gpuctl: cannot serve the kernel on the ports of {connection_file}: {error}")
    finally:
        context.destroy()
        shutil.rmtree(os.path.dirname(inner_file), ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
