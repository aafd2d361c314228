"""A ProxyCommand that drops the line when $CUT pieces have passed it. With $STAY it then stays down."""

import os
import select
import socket
import sys
from pathlib import Path

was_cut = Path("/tmp/was-cut")
if was_cut.exists() and os.environ["STAY"]:
    sys.exit()
left = float("inf") if was_cut.exists() else int(os.environ["CUT"])
with socket.create_connection((sys.argv[1], 22)) as line:
    while True:
        for source in select.select([0, line.fileno()], [], [])[0]:
            if not (data := os.read(source, 1 << 16)):
                sys.exit()
            if (left := left - 1) < 0:
                was_cut.touch()
                sys.exit()
            line.sendall(data) if source == 0 else os.write(1, data)
