"""Under torch.compile, a linear resize whose only consumer is a cross entropy becomes `interpolate_cross_entropy`."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.acceleration.substitutes import call_ours
from tritonops.functional import interpolate_cross_entropy
from tritonops.ops.arguments import ArgumentError
from tritonops.ops.resize.filter_ops import filtered_resize
from tritonops.runtime.call import Call

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


def is_linear_by_sizes(call: Call, logits: Tensor) -> bool:
    attrs = call.attrs
    if call.op is not filtered_resize or attrs.cubic or attrs.antialias:
        return False
    axes = zip(logits.shape[2:], attrs.size, attrs.factors, strict=True)
    return attrs.align_corners or all(not factor or length * factor == size for length, size, factor in axes)


def fused_loss(dtype: torch.dtype, resize: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Tensor:
    """In place of `F.cross_entropy`. `resize` holds the arguments of the resize, which goes if nothing reads it."""
    options, logits = dict(_CROSS_ENTROPY.bind(*args, **kwargs).arguments), resize[0][0]
    del options["input"]
    is_modern = [options.pop(name, None) for name in ("size_average", "reduce")] == [None, None]
    try:
        call = call_ours("interpolate", *resize, lambda call, _: call)
        if is_modern and call.route != "torch" and is_linear_by_sizes(call, logits):
            return interpolate_cross_entropy(logits, align_corners=call.attrs.align_corners, **options).to(dtype)
    except ArgumentError:  # as for targets that are probabilities
        pass
    return F.cross_entropy(*args, **kwargs)


def _only_source(node: torch.fx.Node) -> Any:
    source = node.args[0] if node.args else None
    return source if isinstance(source, torch.fx.Node) and len(source.users) == 1 else None


def fuse_losses(graph: torch.fx.Graph) -> None:
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        resize = _only_source(loss)
        while resize and resize.op == "call_method" and resize.target in ("float", "contiguous"):
            resize = _only_source(resize)
        if not (resize and resize.target is F.interpolate and resize.args and "example_value" in loss.meta):
            continue
        if hasattr(result := loss.meta["example_value"], "__tensor_flatten__"):  # such a subclass has its own kernels
            continue
        with graph.inserting_before(resize):  # the logits may be edited before the loss; if not, Inductor drops this
            logits = graph.call_method("clone", (resize.args[0],))
        loss.args = (result.dtype, ((logits, *resize.args[1:]), dict(resize.kwargs)), *loss.args)
        loss.target = fused_loss
