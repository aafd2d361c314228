"""PyTorch jobs for the tests here. The first argument names one of the functions, and any others are its own."""

import hashlib
import os
import select
import sys
import time

import torch
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset


def train():
    """Fits y = 2x under torchrun, with NCCL and loader workers, and prints the weight."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl")
    inputs = torch.linspace(-1, 1, 64).unsqueeze(1)
    loader = DataLoader(TensorDataset(inputs, 2 * inputs), batch_size=8, num_workers=2, persistent_workers=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(10):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x.cuda()), y.cuda()).backward()
            optimizer.step()
    print(f"weight {model.module.weight.item():.2f}", flush=True)
    distributed.destroy_process_group()


def train_repeatably(steps=None):
    """Trains a small network with loader workers, and prints the number of steps and a digest of the weights.

    Without `steps` it prints "training" once it is under way, and goes on until 200 steps after a line comes on stdin.
    """
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # or cuBLAS is not deterministic
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(1)
    data = TensorDataset(torch.randn(4096, 64), torch.randn(4096, 8))
    layers = [torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(512, 8)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = DataLoader(data, batch_size=64, shuffle=True, num_workers=2, persistent_workers=True)

    last = None if steps is None else int(steps)
    for step, (x, y) in enumerate(endless(loader), start=1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
        if steps is None and step == 20:
            print("training", flush=True)
        if last is None and select.select([sys.stdin], [], [], 0)[0]:
            last = step + 200
        if step == last:
            break

    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()
    assert weights.isfinite().all()
    print(last, hashlib.sha256(repr(weights.tolist()).encode()).hexdigest(), flush=True)


def endless(loader):
    while True:
        yield from loader


def fill():
    """Takes three quarters of the GPU, prints its pid, and sleeps. Two of these do not fit together."""
    _, total = torch.cuda.mem_get_info()
    _kept = torch.zeros(total * 3 // 4, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    print(os.getpid(), flush=True)
    time.sleep(600)


def index_out_of_range():
    """Trips a device-side assert."""
    torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")].cpu()


def run_out_of_memory():
    _, total = torch.cuda.mem_get_info()
    torch.empty(2 * total, dtype=torch.uint8, device="cuda")


def count_gpus():
    print(torch.cuda.device_count())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
