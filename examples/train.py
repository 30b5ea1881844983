"""Trains a small network that uses all five families, beside its plain torch twin.

The task is to segment a noisy disc, on data made here. With no GPU it takes a few tiny steps.
"""

import argparse
import copy
import statistics
import time
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tritonops


class Net(nn.Module):
    """`ops` is torch.nn.functional or tritonops: the calls are the same."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem, self.middle = nn.Conv2d(1, width, 3), nn.Conv2d(width, width, 1)
        self.shift, self.head = nn.Linear(width, 6), nn.Conv2d(width, 1, 1)
        nn.init.zeros_(self.shift.weight)
        self.shift.bias.data = torch.tensor([0.97, 0.02, 0.01, -0.02, 0.97, 0.01])

    def forward(self, x: Tensor, ops: ModuleType) -> Tensor:
        x = tritonops.pad_transform(x, [1, 1], [1, 1]) if ops is tritonops else F.pad(x, [1, 1, 1, 1])
        fine = ops.local_response_norm(self.stem(x).relu(), 5, alpha=0.1)
        coarse = ops.avg_pool2d(self.middle(ops.max_pool2d(fine, 3, 2, 1)).relu(), 3, 1, 1)
        theta = self.shift(ops.adaptive_avg_pool2d(coarse, 1).flatten(1)).view(-1, 2, 3)
        coarse = ops.grid_sample(coarse, ops.affine_grid(theta, coarse.shape, False), align_corners=False)
        return self.head(fine + ops.interpolate(coarse, scale_factor=2))


def make_batch(batch: int, side: int, device: str) -> tuple[Tensor, Tensor]:
    line = torch.linspace(-1, 1, side, device=device)
    x, y, radius = torch.rand(3, batch, 1, 1, 1, device=device)
    disc = ((line - x + 0.5) ** 2 + (line[:, None] - y + 0.5) ** 2 < (0.2 + 0.3 * radius) ** 2).float()
    return disc + torch.randn_like(disc), disc


def train(model: Net, ops: ModuleType, batches: list[tuple[Tensor, Tensor]]) -> tuple[list[float], float]:
    """(each step's loss, the median step in milliseconds)."""
    optimizer, losses, times = torch.optim.Adam(model.parameters(), 3e-3), [], []
    for image, mask in batches:
        start = time.perf_counter()
        loss = F.binary_cross_entropy_with_logits(model(image, ops), mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # waits for the GPU
        times.append(time.perf_counter() - start)
    return losses, 1000 * statistics.median(times)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60 if on_gpu else 4)
    steps, device = max(parser.parse_args().steps, 1), "cuda" if on_gpu else "cpu"
    batch, side, width = (64, 128, 32) if on_gpu else (2, 8, 6)
    torch.manual_seed(0)
    model, data = Net(width).to(device), [make_batch(batch, side, device) for _ in range(8 if on_gpu else 1)]
    batches = [data[step % len(data)] for step in range(steps)]
    if not on_gpu:
        print("No GPU: times mean nothing here, and our kernels run only under TRITON_INTERPRET=1.")
    curves = []
    for name, ops in (("torch", F), ("tritonops", tritonops)):
        losses, step_time = train(copy.deepcopy(model), ops, batches)
        print(f"{name:10} loss {losses[0]:.4f} -> {losses[-1]:.4f}   step {step_time:.2f} ms")
        curves.append(losses)
    torch.testing.assert_close(curves[1], curves[0], rtol=0.05, atol=0)


if __name__ == "__main__":
    main()
