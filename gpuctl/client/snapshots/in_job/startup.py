"""What the snapshot's sitecustomize.py calls, as each Python of the job starts."""

from __future__ import annotations

import sys

from . import children, files, imports, main_script, view


def start() -> None:
    files.install()
    imports.install()
    children.install()
    main_script.install()
    _run_other_sitecustomize()


def _run_other_sitecustomize() -> None:
    """The snapshot's hides any other, such as Debian's or the job's own."""
    sys.path[:] = [entry for entry in sys.path if not view.is_folder(entry + "/_gpud_snapshot")]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
