"""The real program behind a stand-in."""

import os
import subprocess
from dataclasses import dataclass

from gpuctl import terminal
from gpuctl.client.notes import warning
from gpuctl.protocol.wire import Refusal

OUTSIDE = "it is not fenced, and `cancel` cannot end it"


@dataclass
class Engine:
    name: str
    path: bytes
    environment: dict[bytes, bytes]

    def get(self, variable: str) -> str:
        return os.fsdecode(self.environment.get(os.fsencode(variable), b""))

    def set(self, variable: str, value: str) -> None:
        self.environment[os.fsencode(variable)] = os.fsencode(value)

    def ask(self, *arguments: str, input: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        try:
            command = [self.path, *map(os.fsencode, arguments)]
            return subprocess.run(command, input=input, capture_output=True, env=self.environment, close_fds=False)
        except OSError as error:
            raise Refusal(f"cannot run {self.name}: {error.strerror}", "check that it works outside a job") from None

    def failure(self, what: str, said: bytes, hint: str | None = None) -> Refusal:
        """`said` is the engine's own complaint."""
        why = said.decode(errors="replace").strip() or "it gives no reason"
        return Refusal(f"cannot {what}: {why}", hint or f"see whether {self.name} works outside a job")


def warn(text: str, hint: str) -> None:
    terminal.show_note(warning(text, hint))
