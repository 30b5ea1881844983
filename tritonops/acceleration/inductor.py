"""Which calls of an accelerated model are better left to Inductor.

Our op is a fusion barrier, and costs the host more than a generated kernel does.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tritonops.plans.pooling import Windows

SMALL = 1 << 23  # elements; below this the call's host time outweighs the kernel's gain


def why_inductor(name: str, tensors: tuple[Tensor, ...], attrs: Any = None) -> str | None:
    """Without `attrs` it judges by the input alone, which spares Dynamo our checks and their guards."""
    x, trains = tensors[0], torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if name in ("pad", "affine_grid"):
        return "it fuses into its neighbours"
    if name in ("interpolate", "grid_sample"):
        if attrs is None:
            return None
        elements = math.prod(x.shape[:2]) * math.prod(attrs.size)
        elements = elements if name == "grid_sample" else max(elements, x.numel())
    else:
        elements = x.numel()
    if elements < SMALL:
        return "too small to pay for a fusion barrier"
    if not isinstance(attrs, Windows):
        return "a nearest forward fuses" if name == "interpolate" and not trains else None
    keeps_winners = trains and "max" in name
    if not attrs.kernel:
        return "a global reduction fuses" if math.prod(attrs.size) == 1 and not keeps_winners else None
    if all(kernel <= stride for kernel, stride in zip(attrs.kernel, attrs.stride, strict=True)):
        return "disjoint windows fuse"
    return "a small window fuses" if math.prod(attrs.kernel) <= 9 and not keeps_winners else None
