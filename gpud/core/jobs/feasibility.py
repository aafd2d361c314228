"""Refuses a job that this machine could not run even if it were empty, and says what it does have."""

from gpuctl.protocol import mentions
from gpuctl.protocol.units import GIB, commas, count, format_size
from gpuctl.protocol.wire import Refusal
from gpud.core.gpus.matching import has_type, suits, takes_slice
from gpud.core.gpus.sizes import most_to_ask
from gpud.core.state.model import Demand, Gpu
from gpud.core.state.table import Table, is_named


def impossible(message: str, hint: str) -> Refusal:
    """This machine cannot give that. Another may."""
    return Refusal(message, hint, kind="impossible")


def amount_of(name: str, amount: int) -> str:
    if name == "--cpus":
        return count(amount, "CPU")
    if name == "--ram":
        return f"{format_size(amount)} of RAM"
    return f"{amount} {name}"


def check_resources(table: Table, demand: Demand) -> None:
    capacity = table.policy.capacity
    for name, amount in demand.needs.items():
        if name not in capacity:
            known = commas(name for name in capacity if not name.startswith("-"))
            hint = f"there are {known}" if known else "an admin names them under [resources]"
            raise impossible(f"cannot grant {name[:80]!r}: there is no such resource", hint)
        if amount > capacity[name]:
            why = f"there is {amount_of(name, capacity[name])} in all"
            raise impossible(f"cannot grant {amount_of(name, amount)}: {why}", "ask for less")


def resolve_gpu_ids(table: Table, demand: Demand) -> tuple[str, ...]:
    """The whole UUIDs of the GPUs that --gpu-ids names."""
    asked = count(demand.gpus, "GPU")
    if demand.gpus and not table.state.gpus:
        hint = "see whether nvidia-smi works; to try gpud without a GPU, start it with --simulate 2"
        if table.state.out_of_service.let_go:
            hint = f"an admin can end that with `{mentions.DRAIN} --all --off`"
        raise impossible(f"cannot grant {asked}: {table.problem or 'this machine has none'}", hint)
    gpus = table.managed()
    uuids: list[str] = []
    for name in demand.gpu_ids:
        found = [gpu.uuid for gpu in gpus if is_named(gpu, name)]
        if len(found) != 1:
            why = "it fits several" if found else f"the GPUs here are {commas(gpu.label for gpu in gpus)}"
            raise impossible(f"cannot grant GPU {name!r}: {why}", f"see their numbers with `{mentions.LS}`")
        if found[0] in uuids:
            raise Refusal(f"cannot grant GPU {name} twice", "name each GPU once in --gpu-ids", "usage")
        uuids += found
    if uuids and len(uuids) != demand.gpus:
        hint = "leave out -n: --gpu-ids already says how many"
        raise Refusal(f"cannot grant {asked} when --gpu-ids names {len(uuids)}", hint, "usage")
    return tuple(uuids)


def check_gpus(table: Table, demand: Demand) -> None:
    candidates = [gpu for gpu in table.managed() if _is_candidate(table, gpu, demand)]
    if sum(suits(gpu, demand) for gpu in candidates) >= demand.gpus:
        return
    named = [gpu for gpu in candidates if not demand.gpu_ids or gpu.uuid in demand.gpu_ids]
    if len(named) < demand.gpus:
        raise _too_few(table, demand, candidates)
    typed = [gpu for gpu in named if has_type(gpu, demand)]
    if len(typed) < demand.gpus:
        raise _too_few_of_type(demand, named, len(typed))
    raise _too_little_memory(demand, typed)


def _is_candidate(table: Table, gpu: Gpu, demand: Demand) -> bool:
    """A GPU that MIG has split is not leased whole, and its slices go only to jobs that can use one."""
    if table.is_split(gpu.uuid):
        return False
    return not gpu.parent or takes_slice(gpu, demand)


def _too_few(table: Table, demand: Demand, candidates: list[Gpu]) -> Refusal:
    managed = table.managed()
    cards = [gpu for gpu in managed if not gpu.parent]
    why = f"this machine has {len(cards)}" if len(managed) == len(table.state.gpus) else f"gpud manages {len(cards)}"
    if split := len(set(cards) - set(candidates)):
        why += f", {split} of them split by MIG"
    hint = f"ask for at most {len(candidates)}" if candidates and not demand.gpu_ids else f"see `{mentions.LS}`"
    if profiles := commas(dict.fromkeys(gpu.profile for gpu in managed if gpu.parent)):
        hint += f"; one MIG slice is had with --gpu-mem, or --type {profiles}"
    return impossible(f"cannot grant {count(demand.gpus, 'GPU')}: {why}", hint)


def _too_few_of_type(demand: Demand, gpus: list[Gpu], found: int) -> Refusal:
    models = [gpu.name for gpu in gpus]
    listed = ", ".join(f"{models.count(model)} x {model}" for model in dict.fromkeys(models))
    return impossible(
        f"cannot grant {count(demand.gpus, 'GPU')} of type {commas(demand.types)!r}: {found or 'none'} found",
        f"--type takes part of a model's name; the choice is {listed}",
    )


def _too_little_memory(demand: Demand, gpus: list[Gpu]) -> Refusal:
    assert demand.gpu_mem
    what = f"cannot grant {count(demand.gpus, 'GPU')} with {format_size(demand.gpu_mem)}"
    sizes = sorted(
        ((most_to_ask(gpu, demand.share), gpu.memory_total) for gpu in gpus if gpu.memory_total), reverse=True
    )
    if len(sizes) < demand.gpus:
        return impossible(f"{what}: the driver does not report their memory", "leave out --gpu-mem")
    most, reported = sizes[demand.gpus - 1]
    if demand.share:
        return impossible(
            f"{what}: the largest share to be had is {format_size(most)}",
            f"ask for at most --gpu-mem {most >> 20}M, or leave out --share to have all of a GPU",
        )
    why = f"the most to be had is {format_size(most)}"
    if reported < most:
        why += f", of which the driver reports {format_size(reported)} ({reported >> 20}M)"
    return impossible(f"{what}: {why}", f"ask for at most --gpu-mem {most // GIB}G")
