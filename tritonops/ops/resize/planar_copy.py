"""The copy of channels-last logits that torch's cross entropy starts with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonops.engines.restage import add_restage
from tritonops.runtime.buffers import Layout
from tritonops.runtime.op import Op
from tritonops.runtime.plan import Plan


class NoAttrs(NamedTuple):
    pass


class PlanarCopy(Op):
    """Of a dense channels-last tensor."""

    Attrs = NoAttrs
    differentiable = 0

    def results(self, attrs: NoAttrs, *tensors: Any) -> Sequence[Layout]:
        return (Layout(tuple(tensors[0].shape), tensors[0].dtype),)

    def build(self, plan: Plan, attrs: NoAttrs) -> None:
        add_restage(plan, plan.inputs[0], plan.outputs[0])


planar_copy = PlanarCopy("planar_copy")
