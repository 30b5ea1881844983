"""Which calls of an accelerated model are better left to Inductor.

Our op is a fusion barrier, and costs the host more than a generated kernel does.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tritonops.plans.pooling import Windows
from tritonops.runtime.signatures import surely

SMALL = 1 << 23  # elements; below this the call's host time outweighs the kernel's gain
_TOO_SMALL = "too small to pay for a fusion barrier"


def _why_it_fuses(name: str, trains: bool, attrs: Any) -> str | None:
    if not isinstance(attrs, Windows):
        return "a nearest forward fuses" if name == "interpolate" and not trains else None
    keeps_winners = trains and "max" in name
    if not attrs.kernel:
        return "a global reduction fuses" if math.prod(attrs.size) == 1 and not keeps_winners else None
    if all(kernel <= stride for kernel, stride in zip(attrs.kernel, attrs.stride, strict=True)):
        return "disjoint windows fuse"
    return "a small window fuses" if math.prod(attrs.kernel) <= 9 and not keeps_winners else None


def why_inductor(name: str, tensors: tuple[Tensor, ...], attrs: Any = None) -> str | None:
    """Without `attrs` it judges by the input alone, which spares Dynamo our checks and their guards."""
    x, resizes = tensors[0], name in ("interpolate", "grid_sample")
    if name in ("pad", "affine_grid"):
        return "it fuses into its neighbours"
    if attrs is None:
        return _TOO_SMALL if not resizes and surely(x.numel() < SMALL) else None
    # Size comes last: a symbolic one gets a guard, and crossing the bound then compiles the model again.
    if fuses := _why_it_fuses(name, torch.is_grad_enabled() and any(t.requires_grad for t in tensors), attrs):
        return fuses
    elements = math.prod(x.shape[:2]) * math.prod(attrs.size) if resizes else 0
    return _TOO_SMALL if elements < SMALL and (name == "grid_sample" or x.numel() < SMALL) else None
