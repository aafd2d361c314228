"""What the daemon and its clients both know about shares of a GPU's memory.

Where the driver has no hard cap, variables keep a framework within its job's share. The daemon sends them with the
grant, and client/variables.py sets those that the user has not.
"""

from gpuctl.protocol.units import MIB, format_size

# A process's CUDA context and libraries count towards its share, but a framework's limit leaves them out.
CONTEXT_MEMORY = 768 * MIB

# Without these, JAX takes three quarters of the GPU at once, and TensorFlow nearly all that is free.
_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# PyTorch gets none of its own: before release 2.10, the key for a fraction in PYTORCH_CUDA_ALLOC_CONF is an error.
_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "GPUD_MEMORY_FRACTION")
_SIZES = ("CUPY_GPU_MEMORY_LIMIT", "GPUD_MEMORY_LIMIT")


def share_variables(share: int | None, gpu_memory: int) -> dict[str, str]:
    """`share` is the job's --gpu-mem. `gpu_memory` is the total that CUDA reports, or 0 if that is unknown."""
    if not (share and gpu_memory):
        return dict(_ON_DEMAND)
    limit = max(share - CONTEXT_MEMORY, share // 2, 1)  # to CuPy, 0 means no limit
    millionths = max(1, 1_000_000 * limit // gpu_memory)
    fraction = f"{millionths / 1_000_000:.6f}"
    return _ON_DEMAND | dict.fromkeys(_FRACTIONS, fraction) | dict.fromkeys(_SIZES, str(limit))


def advice_in_words(peak: int, asked: int, enough: int) -> str:
    """The end of a sentence about a job that used far less than its --gpu-mem."""
    used = f"used up to {format_size(peak)} of a GPU's memory, and asked for {format_size(asked)}"
    return f"{used}; --gpu-mem {format_size(enough)} should do, and may start sooner"
