"""Tells code from settings and data, by a file's name."""

import os
import re

from gpuctl.client import programs
from gpuctl.client.commands import commandline


def _suffixes(names: bytes) -> tuple[bytes, ...]:
    return tuple(b"." + name for name in names.split())


SHELL_SUFFIXES = _suffixes(b"sh bash zsh ksh sbatch slurm")
CODE_SUFFIXES = SHELL_SUFFIXES + _suffixes(b"py pyx pyi ipynb r R jl lua pl rb js c cc cpp cu cuh h hpp so")
_SETTINGS_SUFFIXES = _suffixes(b"yaml yml toml ini cfg conf gin jsonnet json5 env j2 jinja")
_DATA_SUFFIXES = _suffixes(
    b"pt pth ckpt safetensors onnx gguf npy npz pkl pickle joblib h5 hdf5 parquet arrow feather tfrecord mdb "
    b"csv tsv jsonl db sqlite sqlite3 db-wal db-shm db-journal log out err pid pyc "
    b"png jpg jpeg gif pdf wav flac mp3 mp4"
)
_DATA_FOLDER = re.compile(
    rb"(?:^|/)(?:data|datasets?|out|outputs?|results?|runs|logs?|checkpoints?|ckpts?|wandb|mlruns|multirun|lightning_logs)/"
)
_SETTINGS_PATH = re.compile(rb"conf|cfg|setting|param", re.IGNORECASE)


def is_settings(name: bytes) -> bool:
    return name.endswith(_SETTINGS_SUFFIXES) or (name.endswith(b".json") and bool(_SETTINGS_PATH.search(name)))


def is_data(name: bytes, mode: int) -> bool:
    """Whether it is left out of a snapshot, although git does not ignore it. Jobs write such files for one another."""
    if name.endswith(_DATA_SUFFIXES) or b"events.out.tfevents" in name:
        return True
    if name.endswith(CODE_SUFFIXES) or not _DATA_FOLDER.search(name):
        return False
    is_program = mode & 0o100 and b"." not in os.path.basename(name)
    return not (is_settings(name) or is_program)


def interpreter_words(start: bytes) -> list[bytes]:
    """The command of a file's #! line, without any `env`. Empty if it has none."""
    words = b" ".join(programs.interpreter(start)).split()
    if words[1:2] == [b"-S"]:
        del words[1]
    return commandline.chain(words)[-1] if words else []


def may_be_shell_script(name: bytes, mode: int) -> bool:
    return name.endswith(SHELL_SUFFIXES) or bool(mode & 0o100) or b"." not in name.rpartition(b"/")[2]


def is_shell_script(name: bytes, mode: int, text: bytes) -> bool:
    if words := interpreter_words(text):
        return commandline.program(words) in commandline.POSIX_SHELLS
    # A shell runs a program that has no #! line itself.
    is_plain_program = bool(mode & 0o100) and b"." not in os.path.basename(name) and b"\0" not in text
    return name.endswith(SHELL_SUFFIXES) or is_plain_program
