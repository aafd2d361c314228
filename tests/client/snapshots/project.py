"""A repository that is frozen as `submit` does it, and jobs that are run as a keeper does it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpuctl.client.snapshots.freezing import freeze
from tests.support.harness import NOT_INHERITED, PATIENCE, need_program


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True).stdout


class Project:
    def __init__(self, folder, files=(), repository=True):
        need_program("git")
        self.root, self.store = folder / "my project", folder / "state/gpud/snapshots"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith((*NOT_INHERITED, "PY"))}
        # The tests' own environment has gpud as an editable install, of which each submit would warn.
        (folder / "bin").mkdir()
        (folder / "bin/python").symlink_to(os.path.realpath(sys.executable))
        self.env = inherited | {"XDG_STATE_HOME": str(folder / "state"), "HOME": str(folder)}
        self.env["PATH"] = f"{folder}/bin:/usr/bin:/bin"
        self.env.pop("VIRTUAL_ENV", None)
        self.root.mkdir()
        self.write(dict(files))
        if repository:
            git(self.root, "init", "--quiet")

    def write(self, files):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            if text.startswith("#!"):
                path.chmod(0o755)

    def commit(self):
        git(self.root, "add", "--all")
        git(self.root, "commit", "--quiet", "--message", "Begin")

    def submit(self, *argv, folder="", texts=None, **variables):
        return Job(self.root / folder, argv, self.env | variables, texts)

    def spoil(self, names):
        """Each file keeps its size and its time, so that no cache can tell."""
        for path in (self.root / name for name in names):
            before = path.stat()
            path.write_text(")" * before.st_size)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def delete(self, *names):
        for path in (self.root / name for name in names):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def snapshots(self):
        return sorted(path.parent for path in self.store.glob("*/*/manifest"))


class Job:
    def __init__(self, folder, argv, env, texts):
        self.folder, notes = folder, []
        environment = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        texts = texts and [os.fsencode(text) for text in texts]
        frozen = freeze(bytes(folder), [os.fsencode(word) for word in argv], environment, texts, notes.append)
        self.path = Path(os.fsdecode(frozen["path"]))
        self.said = "\n".join(note.text for note in notes)
        self.warnings = [note.text for note in notes if note.text.startswith("warning")]
        self._argv = [b"bash", b"-c", frozen["shell_texts"][0]] if texts else frozen["command"]
        self._environment = environment | frozen["environment"]

    @property
    def files(self):
        top = self.path / "files"
        return sorted(str(path.relative_to(top)) for path in top.rglob("*") if path.is_symlink() or path.is_file())

    def run(self, task=0):
        """What it prints. Its stderr is kept as `log`."""
        argv = [word.replace(b"{task}", b"%d" % task) for word in self._argv]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
        result = subprocess.run(argv, cwd=self.folder, env=self._environment, check=False, **options)
        self.log = result.stderr
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()
