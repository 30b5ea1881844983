"""Trains a small segmenter beside its untouched twin, and then compares one step of each.

The task is to find a noisy disc and a noisy square, on data made here. With no GPU it takes a few tiny steps.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tritonops


class Segmenter(nn.Module):
    """Plain torch: a pyramid of features, each resized to the finest, and logits resized to the labels."""

    def __init__(self, width: int, classes: int = 3) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, width, 3, 2, 1), nn.Conv2d(width, classes, 1)
        self.levels = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        total = x = self.stem(images).relu()
        for level in self.levels:
            x = level(F.max_pool2d(x, 2)).relu()
            total = total + F.interpolate(x, total.shape[2:], mode="bilinear")
        return F.cross_entropy(F.interpolate(self.head(total), labels.shape[1:], mode="bilinear"), labels)


def make_batch(batch: int, side: int, device: str) -> tuple[Tensor, Tensor]:
    line = torch.linspace(-1, 1, side, device=device)
    x, y, u, v = torch.rand(4, batch, 1, 1, device=device) - 0.5
    disc = torch.hypot(line - x, line[:, None] - y) < 0.4
    square = torch.maximum((line - u).abs(), (line[:, None] - v).abs()) < 0.3
    labels = torch.where(square, 2, disc.long())
    return labels[:, None] + torch.randn(batch, 1, side, side, device=device), labels


def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> list[float]:
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for batch in batches:
        loss = model(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60 if on_gpu else 3)
    steps, device = max(parser.parse_args().steps, 1), "cuda" if on_gpu else "cpu"
    batch, side, width = (32, 384, 32) if on_gpu else (1, 8, 4)
    torch.manual_seed(0)
    plain, data = Segmenter(width).to(device), [make_batch(batch, side, device) for _ in range(4 if on_gpu else 1)]
    fast = tritonops.accelerate(copy.deepcopy(plain))
    curves = []
    for name, model in (("torch", plain), ("tritonops", fast)):
        curves.append(losses := train(model, [data[step % len(data)] for step in range(steps)]))
        print(f"{name:10} loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    torch.testing.assert_close(curves[1], curves[0], rtol=0.05, atol=0)
    tritonops.compare(fast, *data[0])


if __name__ == "__main__":
    main()
