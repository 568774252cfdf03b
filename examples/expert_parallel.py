"""Trains a small MoE network whose experts are divided among the ranks, with FSDP2 for the rest.

torchrun --nproc-per-node 2 examples/expert_parallel.py
torchrun --nproc-per-node 4 examples/expert_parallel.py --checkpoint run --steps 60
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import onednn_ops
from onednn_ops.distributed import shard_experts

HIDDEN, TOKENS = 64, 256


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(onednn_ops.nn.MoE(HIDDEN, 64, 8, top_k=2) for _ in range(2))
        self.head = onednn_ops.nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        balance = 0
        for layer in self.layers:
            routing = layer.route(x)  # type: ignore[operator]
            balance += layer.balancing_loss(routing)  # type: ignore[operator]
            x = x + layer(x, routing)
        return nn.functional.mse_loss(self.head(x), target) + 0.01 * balance


def batch(step: int, mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    """This rank's part of a batch that is the same for any number of ranks."""
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(step))
    x = x.tensor_split(mesh.size())[mesh.get_local_rank()].to(mesh.device_type)
    return x, x.roll(1, 1).abs()


def train(mesh: DeviceMesh, steps: int, checkpoint: Path | None) -> list[float]:
    torch.manual_seed(0)
    model = Network()
    fully_shard(model, mesh=mesh, ignored_params=shard_experts(model, mesh))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model_state_dict": weights, "optim_state_dict": moments}

    # Each save has a folder named for its step, and .metadata is the last file that it writes.
    finished = checkpoint.glob("[0-9]*/.metadata") if checkpoint else ()
    first = max((int(path.parent.name) for path in finished), default=0)
    if checkpoint and first:
        saved = state()
        load(saved, checkpoint_id=checkpoint / str(first))
        set_state_dict(model, optimizer, **saved)

    losses = []
    for step in range(first, first + steps):
        loss = model(*batch(step, mesh))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total, group=mesh.get_group())
        losses.append(total.item() / mesh.size())
        if mesh.get_local_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}", flush=True)
    if checkpoint and losses:
        save(state(), checkpoint_id=checkpoint / str(first + steps))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with expert parallelism, under torchrun.")
    parser.add_argument("--steps", type=int, default=30, help="how many more to take")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save in")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"start it with torchrun: torchrun --nproc-per-node 2 {__file__}")

    device = torch.accelerator.current_accelerator(check_available=True)
    mesh = init_device_mesh(device.type if device else "cpu", (int(os.environ["WORLD_SIZE"]),))
    train(mesh, arguments.steps, arguments.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
