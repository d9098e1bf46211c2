"""Fits y = 3x with data-parallel PyTorch, on GPUs where the task has them.

pq run --nodes 2 --cpus 2 --each-node torchrun train.py
"""

import os
import socket

import torch
import torch.distributed as dist

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
else:
    device = torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
x = torch.linspace(-1, 1, 8 * size, device=device)[rank::size, None]
for _ in range(40):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), 3 * x).backward()
    optimizer.step()

weight = model.module.weight.item()
print(f"rank {rank} of {size} on {socket.gethostname()}: y = {weight:.3f}x\n", end="")
dist.destroy_process_group()
