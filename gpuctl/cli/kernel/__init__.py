"""Jupyter kernels that are jobs. docs/notebooks.md describes them.

    front end ── Jupyter's sockets ── relay.py ── private sockets ── ipykernel, in the job
                                         │                               │
    Jupyter starts ───────────────> supervisor.py ── forks ──> a `run`, and its keeper

relay.py and spec_writer.py run in the kernel's Python, which has Jupyter's libraries but may be 3.8 and lack gpuctl.
So each stands alone, and imports nothing of gpuctl's.
"""
