"""Routing under torch.compile: a pass over Dynamo's graph, and the rule for which calls stay with Inductor.

Our op is a fusion barrier, and costs the host more than a generated kernel does.
"""

import functools
import hashlib
import math
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.acceleration import scope
from tritonops.acceleration.substitutes import NAMES, call_ours
from tritonops.ops.arguments import ArgumentError
from tritonops.ops.pool.pool_plan import Windows
from tritonops.runtime import compat
from tritonops.runtime.buffers import is_channels_last, laid_out
from tritonops.runtime.call import Call
from tritonops.runtime.op import needs_node

SMALL = 1 << 23  # elements; below this the call's host time outweighs the kernel's gain
FORWARD_FUSES = "its forward fuses"  # and its backward is ours


def _why_it_fuses(trains: bool, call: Call) -> str | None:
    attrs, keeps_winners = call.attrs, trains and call.op is not None and "max" in call.op.name
    if not isinstance(attrs, Windows):
        return None
    if not attrs.kernel:
        return "a global reduction fuses" if math.prod(attrs.size) == 1 and not keeps_winners else None
    if all(kernel <= stride for kernel, stride in zip(attrs.kernel, attrs.stride, strict=True)):
        return "disjoint windows fuse"
    return "a small window fuses" if math.prod(attrs.kernel) <= 9 and not keeps_winners else None


def why_inductor(name: str, call: Call, tensors: tuple[Tensor, ...]) -> str | None:
    x, trains = tensors[0], needs_node(*tensors)
    if name in ("pad", "affine_grid"):
        return "it fuses into its neighbours"
    forward_fuses = name == "interpolate" and not isinstance(call.attrs, Windows)
    if fuses := "a nearest forward fuses" if forward_fuses and not trains else _why_it_fuses(trains, call):
        return fuses
    # Size comes last: a symbolic one gets a guard, and crossing the bound then compiles the model again.
    results = math.prod(x.shape[:2]) * math.prod(call.attrs.size) if name in ("interpolate", "grid_sample") else 0
    if results < SMALL and (name == "grid_sample" or x.numel() < SMALL):
        return "too small to pay for a fusion barrier"
    return FORWARD_FUSES if forward_fuses else None


class _OurBackward(torch.autograd.Function):
    """Torch's forward, for Inductor to fuse, with our op's adjoint as its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, torchs: Any) -> Tensor:
        assert call.op is not None
        ctx.op, ctx.adjoint = call.op, call.op.adjoint(call.attrs, x.shape)
        return torchs()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.op(ctx.adjoint, grad)[0], None, None


def routed(name: str, dtype: torch.dtype, channels_last: bool, /, *args: Any, **kwargs: Any) -> Any:
    """What the pass puts in place of `F.name`, whose result has this dtype and layout. AOTAutograd traces it."""
    torchs = functools.partial(getattr(F, name), *args, **kwargs)

    def perform(call: Call, tensors: tuple[Tensor, ...]) -> Any:
        reason = call.reason if call.route == "torch" else why_inductor(name, call, tensors)
        if reason is not None:
            return _OurBackward.apply(tensors[0], call, torchs) if reason == FORWARD_FUSES else torchs()
        result = call.perform(*tensors)
        if isinstance(result, tuple):
            return tuple(laid_out(part, channels_last) for part in result)
        return laid_out(result.to(dtype), channels_last)

    try:
        return call_ours(name, args, kwargs, perform)
    except ArgumentError:
        return torchs()


@functools.cache
def _version() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class RoutingPass:
    """Inductor's `pre_grad_custom_pass`. That slot is global, so this runs the passes that it found there."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: torch.fx.Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        for node in graph.nodes if scope.routes_compiled_graph() else ():
            if node.op == "call_function" and node.target in NAMES and "example_value" in node.meta:
                result = compat.tensors_in(node.meta["example_value"])[0]
                if not hasattr(result, "__tensor_flatten__"):  # such a subclass has its own kernels
                    node.args = (NAMES[node.target], result.dtype, is_channels_last(result), *node.args)
                    node.target = routed

    def uuid(self) -> str | None:
        """Part of the key of compiled code in the disk cache."""
        theirs = [earlier.uuid() if hasattr(earlier, "uuid") else None for earlier in self.earlier]
        ours = (_version(), SMALL) if scope.routes_compiled_graph() else ()
        return repr((ours, theirs)) if all(theirs) else None


def install() -> None:
    """The pass stays once it is there, since it is what keeps routed and plain code apart."""
    may_have_compiled = "torch._dynamo" in sys.modules
    if not isinstance(earlier := compat.inductor_pass(), RoutingPass):
        compat.set_inductor_pass(RoutingPass(earlier), {f"{__name__}.routed": _version()})
        if may_have_compiled:  # such code has no guard on our state
            torch.compiler.reset()
