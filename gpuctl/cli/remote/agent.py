"""`gpuctl agent`: the far end of --on. It acts as the user whom sshd logged in, on requests that come on stdin."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from gpuctl import terminal
from gpuctl.cli import following
from gpuctl.cli.remote import relay
from gpuctl.client import connection, linux, logfile, options
from gpuctl.client.batch import submitting
from gpuctl.client.daemons import LocalBackend, send_job
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.protocol import syscalls, wire
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import readable, valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import folders
from gpuctl.remote.ssh import hosts
from gpuctl.runner import front, joining

_NEWER = "your gpuctl is newer than that host's; upgrade it there"


@cache
def _environment(preamble: str, folder: bytes | None = None) -> dict[bytes, bytes]:
    """The variables of the SSH session, after the preamble has run in `folder`."""
    environment = linux.original_environment()
    if not preamble:
        return environment
    script = f"{{ {preamble}\n}} >&2 || exit\nexec /usr/bin/env -0"
    # Not pipes, which something that it starts in the background would hold open.
    with open(syscalls.memfd_create("out"), "w+b") as out, open(syscalls.memfd_create("err"), "w+b") as err:
        try:
            streams: Message = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            status = subprocess.call(["bash", "-c", script], env=environment, cwd=folder, **streams)
        except OSError as error:
            raise Refusal(f"cannot run bash for the preamble: {error.strerror}", "see targets.toml") from None
        listed, said = (os.pread(file.fileno(), wire.MAX_REQUEST, 0) for file in (out, err))
    if status or not listed:
        why = readable(said).strip().rpartition("\n")[2] or f"it ended with status {status}"
        raise Refusal(f"cannot run the preamble: {why}", "mend it in targets.toml")
    return dict(entry.partition(b"=")[::2] for entry in listed.split(b"\0") if entry)


def decoded(given: Any) -> Any:
    """An option's text, or its list of texts, or True for a flag."""
    if given is True:
        return True
    if isinstance(given, list):
        return list(map(os.fsdecode, given))
    return os.fsdecode(given)


def _request(order: Message) -> JobRequest:
    """The job that an order describes. remote/ssh/orders.py writes them."""
    given = {name: decoded(text) for name, text in order["given"].items()}
    if unknown := given.keys() - {option.name for option in options.OPTIONS[order["verb"]]}:
        raise Refusal(f"cannot use --{min(unknown).replace('_', '-')}", _NEWER, "usage")
    wanted = list(map(os.path.expanduser, order["folders"]))
    folder = next((each for each in wanted if os.path.isdir(each) and os.access(each, os.X_OK)), None)
    if folder is None and not given.keys() & {"after", "after_any"}:  # an earlier job may make it
        raise folders.missing(wanted[0])
    values = options.read_values(order["verb"], given | {"chdir": os.fsdecode(folder or wanted[0])})
    request = JobRequest(order["words"], dict(_environment(order["preamble"], folder)), values)
    if request.output and request.output.startswith("~/"):
        request.output = os.path.expanduser(request.output)
    if request.error and request.error.startswith("~/"):
        request.error = os.path.expanduser(request.error)
    if request.script:
        callers = filter(os.path.isdir, map(os.path.expanduser, order["submit_folders"]))
        request.script_content = order["script"] | {"submit_folder": next(callers, folder or wanted[0])}
    return request


def _call(order: Message) -> Any:
    return connection.call(order["verb"], order["fields"])


def _read(order: Message) -> Any:
    return logfile.read(order["path"], order["inode"], order["at"], order["tail"]) or {}


def _fit(order: Message) -> Any:
    request = _request(order)
    submitting.check_now(request, os.fsencode(request.chdir or ""), request.environment_with_env())
    boot = readable(linux.read("/proc/sys/kernel/random/boot_id")).strip()
    daemon = f"{os.uname().nodename} {boot} {valid_text(connection.find_socket())}"
    return connection.call("fit", {"demand": request.demand()}) | {"daemon": daemon}


def _submit(order: Message) -> Any:
    request = _request(order)
    request.axes = order.get("axes", [])
    fields = submitting.prepare(request, order["lines"], request.spans, terminal.show_note)
    fields["key"], fields["batch"]["provisional"] = order["key"], order["provisional"]
    return send_job(lambda: connection.call("submit", fields, connection.FIRST_CONTACT_SECONDS), fields)


# The daemon's replies are passed on as they are, with their `mentions`.
_OPS: dict[str, Callable[[Message], Any]] = {"call": _call, "read": _read, "fit": _fit, "submit": _submit}


def _become(order: Message, waiter: relay.Waiter) -> NoReturn:
    """Carry out a `spawn`, in a child of the agent whose streams lead back to the user."""
    term = {b"TERM": order["term"]} if order["term"] else {}
    if order["verb"] in ("run", "shell"):
        request = _request(order)
        request.environment |= term
        if order.get("zone"):  # for the times in what gpuctl says; the job keeps this host's zone
            os.environb[b"TZ"] = order["zone"]
            time.tzset()
        front.run(order["verb"], request, waiter)
    os.environb.update(term)
    waiter.started()
    ref, backend = JobRef(**order["where"]), LocalBackend()
    backend.target = order["target"]  # so that ids are shown as the user knows them
    job = backend.job(ref)
    if order["verb"] == "exec":
        if job["cwd"]:
            with suppress(OSError):
                os.chdir(job["cwd"])
        words = list(map(os.fsdecode, order["words"]))
        joining.run(ref, words, _environment(order["preamble"], linux.current_folder()) | term)
    if following.has_terminal(job):
        following.attach(backend, ref, job)
    else:
        following.logs(backend, ref, follow=True, tail=None)
    os._exit(0)


def serve() -> NoReturn:
    if os.isatty(0):
        raise Refusal("cannot be an agent on a terminal", "`gpuctl --on HOST` starts one through ssh", "usage")
    submitting.import_everything()
    # The greeting waits for the daemon, so that one deadline covers whatever hangs on this host.
    with suppress(Refusal):
        LocalBackend(patience=0).stats()
    terminal.emit(hosts.GREETING)
    buffer = bytearray()
    while True:
        while (order := wire.take(buffer, wire.MAX_REPLY)) is None:
            if not (data := os.read(0, 1 << 16)):
                os._exit(0)
            buffer += data
        try:
            if order.get("v") not in range(1, wire.VERSION + 1) or order.get("op") not in (*_OPS, "spawn"):
                raise Refusal("cannot read the request", _NEWER, "protocol")
            if order["op"] == "spawn":
                relay.serve(order, buffer, _become)
            reply = {"ok": _OPS[order["op"]](order)}
        except Refusal as refusal:
            reply = relay.error(refusal)
        terminal.emit(wire.encode(reply))
