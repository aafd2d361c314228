"""Installs a kernel spec with Jupyter's own libraries. It runs in the kernel's Python, and stands alone.

Its arguments are an order as JSON, and the file for its answer, since a Python may print things as it starts.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from typing import Any


def _has_other_python(folder: str, python: str) -> bool:
    try:
        with open(os.path.join(folder, "kernel.json"), encoding="utf-8") as file:
            return python not in json.load(file)["argv"]
    except (OSError, ValueError, KeyError, TypeError):
        return False  # there is no working spec to lose


def install(order: dict[str, Any]) -> dict[str, Any]:
    try:
        from ipykernel.kernelspec import write_kernel_spec  # type: ignore[import-not-found, unused-ignore]
        from jupyter_client.kernelspec import KernelSpecManager  # type: ignore[import-not-found, unused-ignore]
    except ImportError as error:
        return {"missing": str(error)}

    manager, name, prefix = KernelSpecManager(), order["name"], order["prefix"]
    kernels = os.path.join(prefix, "share", "jupyter", "kernels") if prefix else manager.user_kernel_dir
    folder = os.path.join(kernels, name)
    is_replaced = os.path.isdir(folder)
    if not order["may_replace_any"] and _has_other_python(folder, order["python"]):
        return {"taken": folder}

    # Python 3.11 freezes some modules, in which the debugger then cannot stop.
    switches = ["-Xfrozen_modules=off"] if sys.version_info[1] >= 11 else []
    kernel = [order["python"], *switches, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": order["start"] + kernel, "display_name": order["display_name"], "interrupt_mode": "message"}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            draft = write_kernel_spec(os.path.join(scratch, name), overrides=spec)
            manager.install_kernel_spec(draft, name, user=not prefix, prefix=prefix)
    except OSError as error:
        return {"unwritable": folder, "why": error.strerror or str(error)}
    return {"folder": folder, "is_replaced": is_replaced}


if __name__ == "__main__":
    answer = install(json.loads(sys.argv[1]))
    with open(sys.argv[2], "w", encoding="utf-8") as answer_file:
        json.dump(answer, answer_file)
