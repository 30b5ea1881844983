"""Seeded random calls, compared with float64.

A seed fixes the arguments, dtype and layout, which decide what compiles. Its repeats then draw new
sizes and values, so that a long run spends its time on cases and not in the compiler.
"""

import contextlib
import functools
import math
import random

import numpy as np
import torch
import torch.nn.functional as F

import tritonops
from tests import reference
from tests.harness import (
    DEVICE,
    FLOATS,
    ON_GPU,
    assert_near,
    assert_same_bits,
    compare,
    exact,
    laid_out,
    launched,
    randn,
)

LAYOUTS = ("planar", "planar", "channels_last", "channels_last", "transposed", "sliced", "strided", "unaligned")
SPECIALS = (math.nan, math.inf, -math.inf, -math.inf, 0.0, -0.0)


class Caller(torch.nn.Module):
    def forward(self, function, *inputs, **keywords):
        return function(*inputs, **keywords)


class Draw(random.Random):
    """With a `caller`, which is accelerated, calls that torch has too are torch's own, routed."""

    def __init__(self, family, seed, repeat, caller=None):
        super().__init__(f"{family} {seed}")
        self.varying = random.Random(f"{family} {seed} {repeat}")
        torch.manual_seed(self.varying.getrandbits(32))
        self.rank, self.dtype, self.layout = self.randint(1, 3), self.choice(FLOATS), self.choice(LAYOUTS)
        self.options = {"grad_layout": self.choice((self.layout, self.layout, "planar", "transposed", "broadcast"))}
        self.caller = caller

    def spelled(self, value):
        """The same argument, as people also write it."""
        if isinstance(value, list | tuple) and all(type(item) is int for item in value):
            ways = (list, tuple, torch.Size, np.array, torch.tensor, lambda items: [*map(self.spelled, items)])
        elif type(value) is int:
            ways = (int, np.int64, np.int32, torch.tensor)
        else:
            ways = (float, np.float64) if type(value) is float else (lambda same: same,)
        return self.varying.choice(ways)(value)

    def ours(self, name, torchs=None, needs_our_node=False, **arguments):
        if self.caller is None or torchs is None:
            return functools.partial(getattr(tritonops, name), **{key: self.spelled(v) for key, v in arguments.items()})
        # Under saved-tensor hooks the nodes are torch's, as they are under `enable`.
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)
        nodes = contextlib.nullcontext() if needs_our_node or self.varying.random() < 0.5 else hooks

        def routed(*inputs, **keywords):
            with nodes:
                return self.caller(torchs, *inputs, **arguments, **keywords)

        return routed

    def both(self, name, routable=True, needs_our_node=False, **arguments):
        torchs = getattr(F, name)
        return self.ours(name, routable and torchs or None, needs_our_node, **arguments), functools.partial(
            torchs, **arguments
        )

    def each(self, low, high):
        return [self.randint(low, high) for _ in range(self.rank)]

    def data(self, least=1, channels=None, specials=False):
        """Sizes vary by whole vectors on the axes whose alignment picks a kernel."""
        least = [least] * self.rank if isinstance(least, int) else least
        most = {1: 24, 2: 10, 3: 4}[self.rank]
        size = [length + self.varying.randint(0, most) for length in least]
        size[-1] = least[-1] + self.randint(0, 7) + 8 * self.varying.randint(0, 3 - self.rank)
        x = randn(self.varying.randint(1, 3), channels or self.choice((1, 2, 3, 4, 8, 12)), *size, dtype=self.dtype)
        if specials and self.varying.random() < 0.6:
            x = x.round()  # ties
            chosen = torch.rand(x.shape) < self.varying.choice((0.02, 0.3, 0.9))
            values = torch.tensor(self.varying.sample(SPECIALS, 3))[torch.randint(3, x.shape)]
            x = torch.where(chosen.to(DEVICE), values.to(x), x)
        return laid_out(x, self.layout)

    def kernel(self):
        kernel = self.each(1, 3 if self.rank == 3 else 4)
        if self.random() < 0.3:  # past what is unrolled
            kernel[self.randrange(self.rank)] = self.choice((7, 11, 35) if self.rank < 3 else (7,))
        return kernel


@contextlib.contextmanager
def deterministic_if(wanted):
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def pool(draw):
    kind, convention = draw.choice(("max", "max", "avg", "sum", "lp")), draw.choice(("valid", "ceil", "full", "same"))
    kernel, dilation = draw.kernel(), draw.choice(([1] * draw.rank, draw.each(1, 2)))
    padding = [(0, 0) if convention == "same" else (draw.randint(0, 3), draw.randint(0, 3)) for _ in kernel]
    if convention == "valid" and draw.random() < 0.4:
        padding = draw.choice(("same_upper", "same_lower"))
    signed = draw.random() < 0.3
    arguments = {"kind": kind, "kernel_size": kernel, "stride": draw.each(1, 3), "padding": padding}
    arguments |= {"dilation": dilation, "convention": convention, "count_include_pad": draw.random() < 0.5}
    arguments |= {"signed": signed, "p": draw.choice((1, 2, 3) if signed else (1, 1.5, 2, 3, 4))}
    x = draw.data([d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)], specials=kind != "lp")
    if kind == "lp" and signed:  # an odd root is ill-conditioned where the terms cancel
        x.abs_().mul_(draw.varying.choice((-1, 1)))
    ours, theirs = draw.ours("pool", **arguments), functools.partial(reference.pool, **arguments)
    compare(ours, theirs, x, bit_exact=kind == "max", rounded_inputs=kind == "lp", **draw.options)


def sliding(draw):
    draw.rank = 2
    kernel = draw.each(6, 11 if ON_GPU else 7)
    padding = [(draw.randint(0, size), draw.randint(0, size if ON_GPU else 1)) for size in kernel]
    arguments = {"kind": draw.choice(("avg", "sum")), "kernel_size": kernel, "stride": [1] * draw.rank}
    arguments |= {
        "padding": padding,
        "dilation": [1] * draw.rank,
        "convention": "valid",
        "count_include_pad": draw.random() < 0.5,
    }
    x = draw.data(kernel, channels=draw.choice((1, 3, 4, 8)), specials=True)[: 3 if ON_GPU else 1]
    ours, theirs = draw.ours("pool", **arguments), functools.partial(reference.pool, **arguments)
    compare(ours, theirs, x, **draw.options)


def torch_pool(draw):
    stem, kernel = draw.choice(("max", "avg", "lp")), draw.kernel()
    arguments = {
        "kernel_size": kernel,
        "stride": draw.choice((None, draw.each(1, 3))),
        "ceil_mode": draw.random() < 0.5,
    }
    if stem == "lp":
        arguments |= {"norm_type": draw.choice((1, 2, 2.5, -1)), "kernel_size": kernel[0] if draw.rank == 1 else kernel}
    else:
        arguments["padding"] = [draw.randint(0, size // 2) for size in kernel]
    if stem == "avg":
        arguments["count_include_pad"] = draw.random() < 0.5
        arguments |= {"divisor_override": draw.choice((None, None, 3))} if draw.rank > 1 else {}
    x = draw.data(kernel, specials=stem != "lp")
    x = x.abs_().add_(0.5) if stem == "lp" else x
    x = x[0] if draw.random() < 0.2 else x
    ours, theirs = draw.both(f"{stem}_pool{draw.rank}d", stem != "lp", **arguments)
    if stem == "lp" and draw.dtype == torch.float64:  # a learnt exponent
        ours, theirs = ((lambda x, p, f=f: f(x, norm_type=p)) for f in (ours, theirs))
        compare(ours, theirs, x, x.new_tensor(arguments["norm_type"]), **draw.options)
        return
    compare(ours, theirs, x, bit_exact=stem == "max", rounded_inputs=stem == "lp", **draw.options)
    if stem == "max":
        for result, expected in zip(ours(x, return_indices=True), theirs(exact(x), return_indices=True), strict=True):
            assert_same_bits(result, expected)
        assert_same_bits(ours(x), theirs(exact(x), return_indices=True)[0])


def adaptive(draw, size=None, least=None):
    stem = draw.choice(("avg", "max"))
    size = size or draw.choice(([1] * draw.rank, draw.each(1, 5), draw.each(3, 12)))
    ours, theirs = draw.both(f"adaptive_{stem}_pool{draw.rank}d", True, max(size) == 1, output_size=size)
    x = draw.data(least or draw.choice((1, 4, {1: 200, 2: 30, 3: 6}[draw.rank])), specials=True)
    compare(ours, theirs, x, bit_exact=stem == "max", **draw.options)
    if stem == "max":
        values, indices = theirs(exact(x), return_indices=True)
        assert_same_bits(ours(x, return_indices=True)[1], indices)
        assert_same_bits(ours(x), values)


def long_windows(draw):
    taps = draw.choice((130, 300, 1100, 5000, 22000) if ON_GPU else (130, 300, 1100))
    adaptive(draw, [1] * (draw.rank - 1) + [draw.choice((1, 1, 1, 2))], round(taps ** (1 / draw.rank)))


def interpolate(draw):
    mode, x = draw.choice(("nearest", "nearest", "nearest-exact", "area")), draw.data(4, specials=True)
    factors = [draw.choice((0.25, 0.3, 0.5, 0.7, 1, 1.05, 1.5, 2, 2, 2.3, 3, 4)) for _ in range(draw.rank)]
    arguments = draw.choice(
        ({"scale_factor": factors}, {"scale_factor": factors[:1] * draw.rank}, {"size": draw.each(1, 20)})
    )
    ours, theirs = draw.both("interpolate", True, mode == "area", mode=mode, **arguments)
    if mode != "area":
        theirs = functools.partial(reference.nearest, mode=mode, **arguments)
    compare(ours, theirs, x, bit_exact=mode != "area", **draw.options)


def filtered(draw):
    mode = (
        draw.choice(("bilinear", "bilinear", "bicubic"))
        if draw.rank == 2
        else ("linear", "", "trilinear")[draw.rank - 1]
    )
    options = {"mode": mode, "align_corners": draw.random() < 0.4, "antialias": draw.rank == 2 and draw.random() < 0.4}
    factors = [
        draw.choice((0.25, 0.3, 0.5, 0.7, 1, 1.05, 1.5, 2, 2, 2.3, 4, 11 if draw.rank < 3 else 3))
        for _ in range(draw.rank)
    ]
    options |= draw.choice(
        ({"scale_factor": factors}, {"scale_factor": factors[:1] * draw.rank}, {"size": draw.each(1, 20)})
    )
    x = draw.data(4, channels=draw.choice((1, 2, 3, 8, 32 if draw.rank < 3 else 4)))
    compare(
        draw.ours("interpolate", F.interpolate, **options),
        functools.partial(reference.filtered, **options),
        x,
        **draw.options,
    )


def rescale(draw):
    scale, mode = draw.choice((1, 2, 2, 3, 4, 9)), draw.choice(("up", "up", "sum", "mean", "nearest"))
    draw.rank = 2
    name, arguments = ("upscale", {}) if mode == "up" else ("downscale", {"mode": mode})
    x = draw.data(1 if mode == "up" else scale, channels=draw.choice((1, 2, 4)), specials=True)
    x = draw.choice((x, x, x[0], x[0, 0], x[None]))
    ours, theirs = (
        draw.ours(name, scale=scale, **arguments),
        functools.partial(getattr(reference, name), scale=scale, **arguments),
    )
    compare(ours, theirs, x, bit_exact=mode in ("up", "nearest"), **draw.options)


def sample(draw):
    draw.rank = rank = draw.choice((2, 2, 3))
    source, corners = draw.choice(("grid", "grid", "theta", "flow")), draw.random() < 0.5
    options = {"mode": draw.choice(("bilinear", "bilinear", "nearest", "bicubic")[: 6 - rank])}
    options["padding_mode"] = draw.choice(("zeros", "border", "reflection"))
    x = draw.data(
        [draw.choice((2, 16)), 2] if rank == 2 else 2,
        channels=draw.choice((1, 2, 3, 5, 8, 20, 40, 136)[: 12 - 2 * rank]),
    )
    size = [draw.choice((1, 5, 17)) + draw.varying.randint(0, 3) for _ in range(2)] + [3] * (rank - 2)
    batch, wide = x.shape[0], torch.promote_types(draw.dtype, torch.float32)
    if source == "grid":
        where = randn(batch, *size, rank, dtype=wide, layout=draw.choice(("planar", "planar", "transposed", "sliced")))
        torchs = F.grid_sample if wide == draw.dtype and (rank, options["mode"]) != (3, "bicubic") else None
        ours, to_grid = draw.ours("grid_sample", torchs, align_corners=corners, **options), lambda grid: grid
    elif source == "theta":
        where = torch.eye(rank, rank + 1, device=DEVICE) + 0.3 * randn(batch, rank, rank + 1, dtype=wide)
        ours = functools.partial(tritonops.spatial_transformer, size=size, align_corners=corners, **options)
        size = [max(length, 2) for length in size] if corners else size
        ours.keywords["size"] = size
        to_grid = functools.partial(F.affine_grid, size=(batch, 1, *size), align_corners=corners)
    else:
        smoothness = draw.varying.choice((0.1, 3))  # smooth flows merge their taps
        where = randn(batch, rank, *x.shape[2:], dtype=wide, layout=draw.layout).mul_(smoothness).add_(1.3)
        ours, to_grid, corners = functools.partial(tritonops.warp, **options), reference.flow_grid, True

    # Results or gradients jump at whole and half pixels, so rounding decides there.
    lengths = torch.tensor(x.shape[:1:-1])
    position = (to_grid(exact(where)) + 1) * (lengths - int(corners)) - int(not corners)
    ignore = ((position - position.round()).abs() < 1e-3).any(-1)[:, None]
    with deterministic_if(draw.random() < 0.25):
        compare(
            ours,
            lambda x, where: F.grid_sample(x, to_grid(where), align_corners=corners, **options),
            x,
            where,
            ignore=ignore,
        )


def deformable(draw):
    shapes = [(draw.varying.randint(1, 7), draw.varying.randint(1, 7)) for _ in range(draw.randint(1, 4))]
    points, heads = [draw.randint(1, 4) for _ in shapes], draw.randint(1, 3)
    batch, queries, wide = (
        draw.varying.randint(1, 2),
        draw.varying.randint(1, 20),
        torch.promote_types(draw.dtype, torch.float32),
    )
    if draw.random() < 0.4:  # an encoder, whose gradient is summed by windows
        shapes, points, heads = [(h, w * draw.choice((1, 3))) for h, w in shapes[:2]], points[:1] * len(shapes[:2]), 2
        queries = sum(h * w for h, w in shapes)
    value = randn(
        batch,
        sum(h * w for h, w in shapes),
        heads,
        draw.choice((1, 3, 8, 20, 32)),
        dtype=draw.dtype,
        layout=draw.layout,
    )
    # Gradients jump at whole pixels, so stay clear of them.
    sizes = torch.tensor([size[::-1] for size, count in zip(shapes, points, strict=True) for _ in range(count)])
    pixels = torch.randn(batch, queries, heads, sum(points), 2).mul(sizes / 2).add(sizes / 2).floor() + 0.1
    locations = ((pixels + 0.8 * torch.rand_like(pixels) + 0.5) / sizes).to(DEVICE, wide)
    ours, theirs = (
        lambda value, *rest: tritonops.deformable_attention(
            value, [*map(draw.spelled, shapes)], *rest, draw.spelled(points)
        ),
        lambda value, *rest: reference.deformable_attention(value, shapes, *rest, points),
    )
    with deterministic_if(draw.random() < 0.3):
        compare(
            ours,
            theirs,
            value,
            laid_out(locations, draw.layout),
            randn(*locations.shape[:-1], dtype=wide),
            **draw.options,
        )


def roi_align(draw):
    draw.rank = 2
    x, count = draw.data(3, channels=draw.choice((1, 3, 8, 20, 72))), draw.varying.randint(1, 4)
    scale, wide = draw.choice((1.0, 0.25)), torch.promote_types(draw.dtype, torch.float32)
    extent = torch.tensor(x.shape[:1:-1])
    corners = (torch.rand(count, 2) * 1.4 - 0.4) * extent
    corners = torch.cat([corners, corners + (torch.rand(count, 2) ** 2 * 1.5 - 0.05) * extent], 1) / scale
    boxes = torch.cat([torch.randint(len(x), (count, 1)), corners], 1).to(DEVICE, wide)
    arguments = draw.each(1, 5), scale, draw.choice((-1, -1, 1, 2, 3)), draw.random() < 0.5
    with deterministic_if(draw.random() < 0.3):
        compare(
            lambda x: tritonops.roi_align(x, boxes, *map(draw.spelled, arguments)),
            lambda x: reference.roi_align(x, exact(boxes), *arguments),
            x,
            **draw.options,
        )


def compare_loss(x, target, weight=None, **options):
    x, wide = x.detach().requires_grad_(), exact(x).requires_grad_()
    launched.clear()
    result = tritonops.interpolate_cross_entropy(x, target, weight, **options)
    expected = reference.resized_cross_entropy(wide, target.cpu(), None if weight is None else exact(weight), **options)
    assert result.dtype == torch.promote_types(x.dtype, torch.float32)
    assert_near(result, expected)
    grad = laid_out(torch.randn_like(result), "transposed")
    assert_near(torch.autograd.grad(result, x, grad)[0], torch.autograd.grad(expected, wide, exact(grad))[0])
    assert {"loss_kernel", "loss_gradient_kernel"} <= set(launched)


def loss(draw):
    rank, classes = draw.choice((2, 2, 3)), draw.choice((2, 3, 5, 11))
    size = [draw.varying.randint(1, (6 if ON_GPU else 4) + 2 - rank) for _ in range(rank)]
    x = randn(draw.varying.randint(1, 2), classes, *size, dtype=draw.dtype, layout=draw.layout)
    ratios = (0.6, 1, 1.5, 2, 3.3, 4, 9) if ON_GPU else (0.6, 1, 1.5, 2, 3.3)[: 7 - rank]
    resized = [math.ceil(length * draw.choice(ratios)) for length in size]
    target = torch.randint(classes, (len(x), *resized), dtype=draw.choice((torch.int64, torch.uint8)), device=DEVICE)
    options = {"ignore_index": draw.choice((255, 1)), "reduction": draw.choice(("mean", "sum", "none"))}
    options |= {"label_smoothing": draw.choice((0, 0, 0.2)), "align_corners": draw.random() < 0.5}
    target[torch.rand(target.shape) < 0.2] = options["ignore_index"]
    weight = laid_out(randn(classes, dtype=draw.dtype).abs(), draw.layout) if draw.random() < 0.5 else None
    compare_loss(x, laid_out(target, draw.layout), weight, **options)


def lrn(draw):
    arguments = {"size": draw.choice((1, 2, 3, 4, 5, 5, 5, 9, 17, 70)), "alpha": draw.choice((1e-4, 0.1, 2.0))}
    arguments |= {"beta": draw.choice((0.75, 0.75, 0.5, 1.0, 0.0, -0.3)), "k": draw.choice((1.0, 2.0, 0.5))}
    x, backend = draw.data(channels=draw.choice((1, 3, 8, 13, 24, 40))), draw.choice((None, "triton"))
    ours, theirs = draw.both("local_response_norm", False, **arguments)
    compare(functools.partial(ours, backend=backend), theirs, x, rounded_inputs=backend is None, **draw.options)


def pad(draw):
    mode = draw.choice(("constant", "constant", "reflect", "replicate", "circular"))
    amounts = [
        draw.choice((-1, 0, 0, 1, 2, 3, 8) if mode == "constant" else (-1, 0, 1, 1, 2, 3)) for _ in range(2 * draw.rank)
    ]
    value = draw.choice((None, -0.0, 1.5, -math.inf, math.nan)) if mode == "constant" else None
    if draw.caller and mode == "constant" and draw.options["grad_layout"] == "transposed":
        draw.options["grad_layout"] = "planar"  # torch's crop keeps such strides, so that backward stays torch's
    ours, theirs = draw.both("pad", max(amounts) > 0, mode == "circular", pad=amounts, mode=mode, value=value)
    compare(ours, theirs, draw.data(4, specials=True), bit_exact=True, **draw.options)


def pad_transform(draw):
    axes = draw.randint(1, draw.rank + 2)
    before, after = ([draw.choice((-1, 0, 0, 1, 3)) for _ in range(axes)] for _ in range(2))
    x = draw.data(3, channels=draw.choice((3, 8)))
    x = laid_out(torch.cat([x] * 3), draw.layout)
    ours = draw.ours("pad_transform", before=before, after=after, backend=draw.choice((None, None, "triton")))
    compare(ours, lambda x: reference.pad_transform(x, before, after), x, bit_exact=True, **draw.options)


FAMILIES = (
    pool,
    sliding,
    torch_pool,
    adaptive,
    long_windows,
    interpolate,
    filtered,
    rescale,
    sample,
    deformable,
    roi_align,
    loss,
    lrn,
    pad,
    pad_transform,
)
