"""The client of gpud, the daemon that shares a Linux server's GPUs."""

__all__ = [
    "CudaInitialised",
    "Error",
    "Executor",
    "GpuInfo",
    "Job",
    "JobFailed",
    "JobFuture",
    "JobInfo",
    "Lease",
    "Refused",
    "Status",
    "Unavailable",
    "UsageError",
    "WaitTimeout",
    "lease",
    "resume",
    "status",
    "submit",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.api import Job, Lease, lease, status, submit
    from gpuctl.errors import CudaInitialised, Error, JobFailed, Refused, Unavailable, UsageError, WaitTimeout
    from gpuctl.executor.future import JobFuture
    from gpuctl.executor.interface import Executor
    from gpuctl.notebooks import resume
    from gpuctl.results import GpuInfo, JobInfo, Status

    __version__: str
else:

    def __getattr__(name):
        """The API is loaded on first use, because every `gpuctl run` imports this package."""
        if name == "__version__":
            from gpuctl.protocol.wire import RELEASE

            return RELEASE
        if name in ("resume", "load_ipython_extension", "unload_ipython_extension"):
            from gpuctl import notebooks

            return getattr(notebooks, name)
        if name in ("Executor", "JobFuture"):
            from gpuctl.executor import interface

            return getattr(interface, name)
        if name not in __all__:
            raise AttributeError(f"module 'gpuctl' has no attribute {name!r}")
        from gpuctl import api, errors, results

        return next(getattr(module, name) for module in (api, errors, results) if hasattr(module, name))
