"""Changes one service of a Compose project, as `compose config` gives it. Only one that asks for GPUs gets any."""

from typing import Any

from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import gpus
from gpuctl.runner.containers.engine import warn
from gpuctl.runner.containers.image import VARIABLES_LABEL
from gpuctl.runner.containers.job import LABEL, Job

Service = dict[str, Any]


def put_in_job(job: Job, name: str, service: Service) -> None:
    if service.get("cgroup_parent"):
        raise Refusal(f"cannot start the service {name}: its cgroup_parent would leave the job", "take that line out")
    deploy = service.get("deploy", {})
    policy = service.pop("restart", "no")
    if deploy.pop("restart_policy", {"condition": "none"}).get("condition") != "none" or policy != "no":
        text = f"the restart policy of the service {name} is off: it would come back after its job, with no lease"
        warn(text, "`gpuctl submit --retries N` runs a job again")

    requests = [*service.get("gpus", ()), *deploy.get("resources", {}).get("reservations", {}).get("devices", ())]
    for request in requests:
        _with_own_gpus(job, request)
    if "devices" in service:
        service["devices"] = [each for device in service["devices"] for each in _as_cdi_names(job, device)]

    environment = service.setdefault("environment", {})
    if environment.get(gpus.VARIABLE) is not None:
        environment[gpus.VARIABLE] = gpus.as_variable(job, environment[gpus.VARIABLE])
    elif not (requests or service.get("devices")):
        environment[gpus.VARIABLE] = commas(job.uuids) or "void"  # CUDA's images say `all`
    variables = job.variables_beside(environment)
    for variable, value in variables.items():
        environment[variable] = value.replace("$", "$$")
    service.setdefault("labels", {}).update({LABEL: job.mark, VARIABLES_LABEL: " ".join(sorted(variables))})


def _with_own_gpus(job: Job, request: dict[str, Any]) -> None:
    driver, names = request.get("driver"), request.get("device_ids")
    if driver == "cdi":
        request["device_ids"] = [each for name in names or () for each in gpus.as_cdi_names(job, name)]
    elif driver == "nvidia" or (not driver and "gpu" in request.get("capabilities", ["gpu"])):
        number = str(request.pop("count", "all"))
        request["device_ids"] = (gpus.by_names(job, names) if names else gpus.by_count(job, number)) or ["none"]


def _as_cdi_names(job: Job, device: str | dict[str, str]) -> list[str | dict[str, str]]:
    source = device if isinstance(device, str) else device["source"]
    return [*gpus.as_cdi_names(job, source)] if source.startswith(gpus.CDI) else [device]
