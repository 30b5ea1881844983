"""GPU time and peak memory of a training step: untouched, under `enable` and under `accelerate`.

Steps run under bf16 autocast, in channels-last. Needs the "models" extra.
"""

import argparse
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from tabulate import tabulate
from tqdm import tqdm

import tritonops
from tritonops.bench.timing import require_gpu, stamp

# name -> (batch, the image's side)
MODELS = {
    "segformer_b0": (16, 512),
    "depth_anything": (16, 518),
    "deformable_detr": (4, 896),
    "inception_v3": (128, 299),
    "googlenet": (128, 224),
    "vgg16": (128, 224),
    "resnet18": (256, 224),
}
STEPS = 2


def build(name: str, batch: int, side: int) -> tuple[torch.nn.Module, Callable[[Any], torch.Tensor]]:
    """(a model with random weights, the loss of its output)."""
    import torchvision
    import transformers

    if name == "segformer_b0":
        labels = torch.randint(150, (batch, side, side))
        model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
        return model, lambda out: F.cross_entropy(F.interpolate(out.logits, (side, side), mode="bilinear"), labels)
    if name == "depth_anything":
        model = transformers.DepthAnythingForDepthEstimation(transformers.DepthAnythingConfig())
        return model, lambda out: out.predicted_depth.float().mean()
    if name == "deformable_detr":
        backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
        model = transformers.DeformableDetrModel(transformers.DeformableDetrConfig(backbone_config=backbone))
        return model, lambda out: out.last_hidden_state.float().mean()
    if name in ("inception_v3", "googlenet"):
        model = torchvision.models.get_model(name, init_weights=False)
        return model, lambda outs: torch.stack(outs).float().mean()
    return torchvision.models.get_model(name), lambda out: out.float().mean()


def profile(model: torch.nn.Module, loss: Callable[[Any], torch.Tensor], images: torch.Tensor) -> tuple[float, float]:
    """(milliseconds in kernels, peak megabytes) of one step."""

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(model(images))
        value.backward()
        model.zero_grad()

    step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    return sum(event.device_time for event in trace.events()) / STEPS / 1000, torch.cuda.max_memory_allocated() / 1e6


def measure(name: str, execution: str) -> dict[str, Any]:
    batch, side = MODELS[name]
    with torch.device("cuda"):
        model, loss = build(name, batch, side)
        images = torch.randn(batch, side, side, 3).movedim(-1, 1)
    model.to("cuda", memory_format=torch.channels_last).train()
    if execution == "compiled":
        model.compile()
    plain_ms, plain_peak = profile(model, loss, images)
    with tritonops.enable():
        figures = {"enable": profile(model, loss, images)}
    figures["accelerate"] = profile(tritonops.accelerate(model), loss, images)
    tritonops.restore(model)
    record = {"model": name, "batch": batch, "execution": execution, "torch_ms": round(plain_ms, 2)}
    for way, (milliseconds, peak) in figures.items():
        record |= {way: round(plain_ms / milliseconds, 3), f"{way}_peak": round(peak / plain_peak, 2)}
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="eager", help='a regular expression on "model eager" and "model compiled"')
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/models.csv")
    options = parser.parse_args()
    require_gpu("The model benchmark")
    cases = itertools.product(MODELS, ("eager", "compiled"))
    records = []
    for case in tqdm([case for case in cases if re.search(options.filter, " ".join(case))]):
        records.append(measure(*case))
        pd.DataFrame(records).assign(measured_on=stamp()).to_csv(options.out, index=False)
    print(tabulate(records, "keys", "github"))


if __name__ == "__main__":
    main()
