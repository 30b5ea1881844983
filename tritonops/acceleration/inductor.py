"""Routing under torch.compile: a pass over Dynamo's graph, and the rule for which calls stay with Inductor.

Our op is a fusion barrier, and costs the host more than a generated kernel does.
"""

import functools
import hashlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.acceleration import scope
from tritonops.acceleration.casts import skip_casts
from tritonops.acceleration.fused_loss import fuse_losses
from tritonops.acceleration.substitutes import NAMES, call_ours
from tritonops.ops.arguments import ArgumentError
from tritonops.ops.pool.pool_plan import Windows
from tritonops.ops.resize.filter_ops import filtered_resize
from tritonops.runtime import compat
from tritonops.runtime.buffers import is_channels_last, laid_out
from tritonops.runtime.call import Call
from tritonops.runtime.op import needs_node

SMALL = 1 << 23  # elements; below this the call's host time outweighs the kernel's gain
_INSERTED = f"{__name__}.routed", "tritonops.acceleration.fused_loss.fused_loss"  # what our pass puts in a graph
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
    if name in ("deformable_attention", "roi_align"):
        return None
    is_filtered = call.op is filtered_resize
    # Inductor has no kernel of its own for antialiasing, and its cubic and 3-D ones share no loads.
    is_simple = not is_filtered or not (call.attrs.antialias or call.attrs.cubic or len(call.attrs.size) == 3)
    forward_fuses = name == "interpolate" and not isinstance(call.attrs, Windows) and is_simple
    if fuses := "a resize's forward fuses" if forward_fuses and not trains else _why_it_fuses(trains, call):
        return fuses
    if is_filtered and trains:  # at any size, since Inductor's backward is atomic adds into zeros
        return FORWARD_FUSES if forward_fuses else None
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
        if call.op is filtered_resize and not tensors[0].is_floating_point():  # torch rounds uint8 its own way
            return torchs()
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


def _route_calls(graph: torch.fx.Graph) -> None:
    if not scope.routes_compiled_graph():
        return
    fuse_losses(graph)
    for node in graph.nodes:
        if node.op == "call_function" and node.target in NAMES and "example_value" in node.meta:
            result = compat.tensors_in(node.meta["example_value"])[0]
            if not hasattr(result, "__tensor_flatten__"):  # such a subclass has its own kernels
                node.args = (NAMES[node.target], result.dtype, is_channels_last(result), *node.args)
                node.target = routed


class ChainedPass:
    """One of Inductor's custom passes. Their slots are global, so this also runs the passes that it found there."""

    def __init__(self, ours: Callable[[torch.fx.Graph], None], earlier: Any) -> None:
        self.ours = ours
        self.earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: torch.fx.Graph) -> None:
        for graph_pass in (*self.earlier, self.ours):
            graph_pass(graph)

    def uuid(self) -> str | None:
        """Part of the key of compiled code in the disk cache."""
        theirs = [earlier.uuid() if hasattr(earlier, "uuid") else None for earlier in self.earlier]
        routes = self.ours is _route_calls and scope.routes_compiled_graph()
        return repr((_version(), routes and SMALL, theirs)) if all(theirs) else None


def install() -> None:
    """The passes stay once they are there, since they are what keeps routed and plain code apart."""
    may_have_compiled = "torch._dynamo" in sys.modules
    for slot, ours in (("pre_grad_custom_pass", _route_calls), ("post_grad_custom_pre_pass", skip_casts)):
        if not isinstance(earlier := compat.inductor_pass(slot), ChainedPass):
            compat.set_inductor_pass(slot, ChainedPass(ours, earlier), dict.fromkeys(_INSERTED, _version()))
            if may_have_compiled and ours is _route_calls:  # such code has no guard on our state
                torch.compiler.reset()
