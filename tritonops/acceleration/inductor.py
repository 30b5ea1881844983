"""Which calls of an accelerated model are better left to Inductor.

Our op is a fusion barrier, and costs the host more than a generated kernel does.
"""

import math

from torch import Tensor

from tritonops.ops.windows import Windows

SMALL = 1 << 23  # elements; below this the call's host time outweighs the kernel's gain


def why_inductor(name: str, attrs: object, tensors: tuple[Tensor, ...], trains: bool) -> str | None:
    if name in ("pad", "affine_grid"):
        return "it fuses into its neighbours"
    x, size = tensors[0], getattr(attrs, "size", ())
    outputs = math.prod(x.shape[: x.dim() - len(size)]) * math.prod(size) if isinstance(size, tuple) else 0
    if x.numel() < SMALL and outputs < SMALL:
        return "too small to pay for a fusion barrier"
    if not isinstance(attrs, Windows):
        return "a nearest forward fuses" if name == "interpolate" and not trains else None
    if not attrs.kernel:
        is_global = all(count == 1 for count in attrs.size)
        return "a global reduction fuses" if is_global and not (trains and "max" in name) else None
    if all(kernel <= stride for kernel, stride in zip(attrs.kernel, attrs.stride, strict=True)):
        return "disjoint windows fuse"
    return "a small window's forward fuses" if not trains and math.prod(attrs.kernel) <= 9 else None
