"""The stand-ins for Apptainer and enroot. Their containers stay in the job by themselves, and need only variables."""

from gpuctl.runner.containers import gpus
from gpuctl.runner.containers.engine import Engine, warn
from gpuctl.runner.containers.job import Job


def adapt_enroot(engine: Engine, job: Job, arguments: list[str]) -> list[str]:
    _name_gpus(engine, job)
    return arguments


def adapt_apptainer(engine: Engine, job: Job, arguments: list[str]) -> list[str]:
    """It is also called singularity. With the prefix, a variable gets past --cleanenv and --containall."""
    _name_gpus(engine, job)
    prefixes = ("APPTAINERENV_", "SINGULARITYENV_")
    names = [name for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if name.encode() in engine.environment]
    for name in [*names, *job.variables]:
        if not any(engine.get(prefix + name) for prefix in prefixes):
            for prefix in prefixes:
                engine.set(prefix + name, engine.get(name))
    verbs = [word for word in arguments if not word.startswith("-")][:2]
    if verbs in (["instance", "start"], ["instance", "run"]):
        text = "an instance gets a cgroup of its own, which is outside the job's fence"
        warn(text, f"use `{engine.name} exec` or `{engine.name} run`")
    return arguments


def _name_gpus(engine: Engine, job: Job) -> None:
    """NVIDIA's container library reads this, under enroot and under Apptainer's --nvccli."""
    wanted = engine.get(gpus.VARIABLE) or ("all" if job.uuids else "void")
    engine.set(gpus.VARIABLE, gpus.as_variable(job, wanted))
