"""One request to a running daemon, for `gpud check`."""

import socket
from pathlib import Path
from typing import Any

from gpuctl.protocol import wire
from gpuctl.protocol.wire import Refusal

ANSWER_SECONDS = 10
_START = "start it with `systemctl start gpud`; `journalctl -u gpud` says why it stopped"


def ask(path: Path, verb: str, **fields: Any) -> Any:
    """The reply. A Refusal has the code "absent" if no daemon runs, and "denied" if this user may not ask."""
    buffer = bytearray()
    try:
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.settimeout(ANSWER_SECONDS)
            daemon.connect(str(path))
            daemon.sendall(wire.encode({"v": wire.VERSION, "verb": verb, **fields}))
            while (reply := wire.take(buffer, wire.MAX_REPLY)) is None:
                if not (data := daemon.recv(1 << 16)):
                    raise ConnectionResetError(0, "it closed the connection")
                buffer += data
    except (FileNotFoundError, ConnectionRefusedError):
        raise Refusal(f"no daemon is running at {path}", _START, "absent") from None
    except PermissionError:
        hint = "run `sudo gpud check`, or join the socket's group"
        raise Refusal(f"you may not open {path}", hint, "denied") from None
    except OSError as error:
        raise Refusal(f"the daemon at {path} does not answer: {error.strerror or error}", _START) from None
    if "error" in reply:
        message, hint, code = (reply["error"][key] for key in ("message", "hint", "code"))
        raise Refusal(message, "mend that, then `systemctl start gpud`" if code == "down" else hint, code)
    return reply["ok"]
