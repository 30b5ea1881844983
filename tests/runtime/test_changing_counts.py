"""The ops whose box, query or label counts change every step: compiled, exported and captured."""

import pytest
import torch
from torch.export import Dim

import tritonops as T
from tests.harness import DEVICE, assert_near, launched, randn
from tritonops.bench.workloads import run


class Head(torch.nn.Module):
    def forward(self, x, boxes, locations, labels):
        value = x.flatten(2).mT[:, :, None]
        attended = T.deformable_attention(value, [(4, 6)], locations, locations[..., 0])
        return T.roi_align(x, boxes, 2).sin().sum() + attended.sin().sum() + T.interpolate_cross_entropy(x, labels)


def inputs(count):
    boxes = randn(count, 5, dtype=torch.float64).sigmoid() * 2 + torch.tensor([0, 0, 0, 2, 2], device=DEVICE)
    x, locations = randn(2, 3, 4, 6, dtype=torch.float64), randn(2, count, 1, 1, 2, 2, dtype=torch.float64).sigmoid()
    return x.requires_grad_(), boxes, locations.requires_grad_(), torch.randint(3, (2, count, 8), device=DEVICE)


def step(function, tensors):
    return run(function, tensors, tensors[0].new_ones(()))


def assert_as_eager(results, tensors):
    assert {"roi_align_backward_kernel", "deformable_backward_kernel", "loss_gradient_kernel"} <= set(launched)
    for result, wanted in zip(results, step(Head(), tensors), strict=True):
        assert_near(result, wanted)


def test_one_compiled_graph_serves_every_count():
    torch._dynamo.reset()
    compiled = torch.compile(
        Head(), fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    compiled(*inputs(7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(step(compiled, tensors := inputs(9)), tensors)


def test_one_exported_program_serves_every_count():
    counts = None, {0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {1: Dim.DYNAMIC}
    program = torch.export.export(Head(), inputs(7), dynamic_shapes=counts)
    assert_as_eager(step(program.module(), tensors := inputs(9)), tensors)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_boxes_locations_and_labels():
    tensors, graph = inputs(11), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(Head(), tensors)
    for tensor, fresh in zip(tensors, inputs(11), strict=True):
        tensor.detach().copy_(fresh.detach())
    graph.replay()
    assert_as_eager(results, [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors])
