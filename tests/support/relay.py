"""Stands between gpuctl and the daemon, and loses one reply, as a crash at the worst moment would."""

import select
import socket
import threading
from contextlib import suppress

import msgpack


class Relay:
    def __init__(self, gpud, loses, hang_up=False):
        """The first request with the verb `loses` is carried out, and its client hears no more on that connection."""
        self._target, self._verb, self._hang_up = str(gpud.socket), loses, hang_up
        self._listening = socket.socket(socket.AF_UNIX)
        self._listening.bind(str(gpud.folder / "relay"))
        self._listening.listen()
        self.env = gpud.env | {"GPUD_SOCKET": str(gpud.folder / "relay")}
        self.lost = False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listening.shutdown(socket.SHUT_RDWR)
        self._listening.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._pass, args=[self._listening.accept()[0]], daemon=True).start()

    def _pass(self, client):
        deaf = False
        with client, socket.socket(socket.AF_UNIX) as daemon, suppress(OSError):
            daemon.connect(self._target)
            while True:
                source = select.select([client, daemon], [], [])[0][0]
                if not (data := source.recv(1 << 16)) or (source is daemon and deaf and self._hang_up):
                    return
                if source is client:
                    if not self.lost and msgpack.unpackb(data[4:])["verb"] == self._verb:
                        deaf = self.lost = True
                    daemon.sendall(data)
                elif not deaf:
                    client.sendall(data)
