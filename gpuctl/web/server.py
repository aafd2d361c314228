"""Listens, says how to get in, and turns refusals into answers."""

import asyncio
import errno
import logging
import os
import shlex
import signal
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from gpuctl.client import connection
from gpuctl.client.batch import submitting
from gpuctl.client.linux import user_name
from gpuctl.client.notes import Note, OnNote, warning
from gpuctl.protocol.wire import MAX_SOCKET_PATH, Refusal
from gpuctl.remote import backends
from gpuctl.remote.parallel import at_once
from gpuctl.web import guard, routes, zone
from gpuctl.web.hosts import Hosts

FIRST_PORT, PORTS = 8400, 400  # each user has the same one every time, if it is free
MAX_BODY = 1 << 24
STATIC = Path(__file__).with_name("static")
_STATUS = {"usage": 400, "token": 401, "foreign": 403, "denied": 403, "unknown": 404, "away": 503}
# A machine's own table of types may be missing, or wrong.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@web.middleware
async def _explained(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal("cannot take so much at once", "use `gpuctl submit --file`", "usage")
    except Refusal as raised:
        refusal = raised
    status = _STATUS.get(refusal.code, 409)
    if not request.path.startswith("/api/"):
        return web.Response(status=status, text=refusal.explain("gpuctl") + "\n")
    error = {"code": refusal.code, "message": refusal.message, "hint": refusal.hint}
    if isinstance(refusal, connection.MarkedRefusal):
        error["from"] = "daemon"
    return web.json_response({"error": error}, status=status)


def application(door: guard.Guard, hosts: Hosts) -> web.Application:
    # Read once, so that an upgrade does not give this server a newer page.
    files = {file.name: (file.read_bytes(), _TYPES[file.suffix]) for file in STATIC.iterdir() if file.suffix in _TYPES}
    files["zone_periods.js"] = zone.as_script(), _TYPES[".js"]

    async def static(request: web.Request) -> web.Response:
        if (found := files.get(request.match_info.get("name", "index.html"))) is None:
            raise web.HTTPNotFound
        return web.Response(body=found[0], content_type=found[1], charset="utf-8")

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(guard.HEADERS)

    app = web.Application(middlewares=[_explained, door.check], client_max_size=MAX_BODY)
    app.add_routes([web.get("/", static), web.get("/static/{name}", static), *routes.Routes(hosts).table()])
    app.on_response_prepare.append(add_headers)
    return app


def _own_port() -> int:
    return FIRST_PORT + os.geteuid() % PORTS


def _on_port(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _own_port() if port is None else port))
    except OSError as error:
        if port is None:
            return _on_port(0)
        why = os.strerror(error.errno or 0)
        raise Refusal(f"cannot listen on port {port}: {why}", "give another --port, or none") from None


def _on_socket(path: str) -> socket.socket:
    listening, mask = socket.socket(socket.AF_UNIX), os.umask(0o177)
    try:
        if len(os.fsencode(path)) > MAX_SOCKET_PATH:
            raise OSError(errno.ENAMETOOLONG, "its path is too long")
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise OSError(errno.EEXIST, "it exists, and is not a socket")
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)  # a server that was killed left it
        listening.bind(path)
    except OSError as error:
        raise Refusal(f"cannot listen on {path}: {error.strerror}", "give a new name in a folder of yours") from None
    finally:
        os.umask(mask)
    return listening


async def _run(
    hosts: Hosts, listening: socket.socket, path: str | None, on_note: OnNote, on_address: Callable[[str], None]
) -> int:
    door, loop = guard.Guard(), asyncio.get_running_loop()
    runner = web.AppRunner(application(door, hosts), access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listening).start()
    stops: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, stops.put_nowait, number)
    port = _own_port() if path else listening.getsockname()[1]
    target = path.replace("\\", "\\\\").replace(":", "\\:") if path else f"127.0.0.1:{port}"  # ssh splits at colons
    tunnel = shlex.join(["ssh", "-N", "-L", f"{port}:{target}", f"{user_name()}@{os.uname().nodename}"])
    on_note(Note(f"on your own computer, run `{tunnel}`"))
    on_note(Note("then open this address, and keep it to yourself: whoever has it can run commands as you"))
    on_address(f"http://127.0.0.1:{port}/?token={door.token}")
    return await stops.get()


def _connect(hosts: Hosts, on_note: OnNote) -> None:
    """Before the page is up, since only then can ssh ask for a password."""
    for refusal in at_once(hosts.all, lambda host: host.reader.stats()).refusals.values():
        if len(hosts.all) == 1 and not isinstance(refusal, connection.Away):
            raise refusal
        on_note(warning(f"{refusal.message}; the page will wait for it"))


def serve(
    on: str | None, port: int | None, path: str | None, on_note: OnNote, on_address: Callable[[str], None]
) -> int:
    """Serve until a signal comes, and return its number. `on_address` gets the page's address once it is up."""
    submitting.import_everything()
    backends.import_everything()
    if path == "":
        raise Refusal("--socket: cannot use '' as a path", "check the variable that should hold it", "usage")
    hosts = Hosts(on)
    _connect(hosts, on_note)
    # aiohttp logs a traceback for each malformed request, which anyone here can send.
    logging.getLogger("aiohttp.server").addFilter(lambda entry: not _is_bad_request(entry))
    path = None if path is None else os.path.abspath(path)
    listening = _on_socket(path) if path else _on_port(port)
    try:
        return asyncio.new_event_loop().run_until_complete(_run(hosts, listening, path, on_note, on_address))
    finally:
        if path:
            with suppress(OSError):
                os.unlink(path)


def _is_bad_request(entry: logging.LogRecord) -> bool:
    return bool(entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError | ConnectionError))
