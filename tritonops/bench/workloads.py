"""Workloads files: one JSON object per line, each a call to time or tune."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops import functional
from tritonops.bench.inputs import SECOND_INPUTS
from tritonops.ops.resize.resize_checks import FILTERED

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
LOSS = "interpolate_cross_entropy"
FUSED = ("deformable_attention", "roi_align", LOSS)
SAMPLERS = ("grid_sample", "spatial_transformer", "warp")
_VARIANT = re.compile(f"({'|'.join(DTYPES)})-(nchw|nhwc)(-sliced)?")
_FIELDS = set("name family op shape args grid variants modes series at points queries boxes sides labels".split())


class WorkloadError(ValueError):
    pass


class Row(NamedTuple):
    """One workload, in one variant and mode."""

    suite: str
    workload: dict[str, Any]
    variant: str
    mode: str

    @property
    def label(self) -> str:
        return f"{self.workload['name']} {self.variant} {self.mode}"

    @property
    def family(self) -> str:
        return str(self.workload.get("family", self.workload["op"]))

    @property
    def op(self) -> str:
        return str(self.workload["op"])

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.workload.get("args", {}))

    def ours(self, **overrides: Any) -> Callable[..., Any]:
        function, arguments = getattr(functional, self.op), self.arguments | overrides
        if self.op == "deformable_attention":
            return lambda value, locations, weights: function(value, locations=locations, weights=weights, **arguments)
        return lambda *inputs: function(*inputs, **arguments)

    def on_meta(self) -> tuple[Callable[..., Any], list[Tensor]]:
        """(our function, its inputs) on the meta device, where it runs its checks and then goes to torch."""
        return self.ours(**{"backend": None} if "backend" in self.arguments else {}), self.inputs("meta")

    def inputs(self, device: Any) -> list[Tensor]:
        """Fresh random inputs: the data, and then any coordinates, boxes or labels."""
        dtype, layout, sliced = _VARIANT.fullmatch(self.variant).groups()  # type: ignore[union-attr]
        batch, channels, *size = self.workload["shape"]
        stored = [length + 3 * bool(sliced) for length in size]
        if layout == "nhwc":
            x = torch.randn(batch, *stored, channels, dtype=DTYPES[dtype], device=device).movedim(-1, 1)
        else:
            x = torch.randn(batch, channels, *stored, dtype=DTYPES[dtype], device=device)
        if self.arguments.get("norm_type", self.arguments.get("p", 2)) % 2:
            x.abs_()  # or a sum of powers could have no root
        inputs = [x[(slice(None), slice(None), *(slice(1, 1 + length) for length in size))] if sliced else x]
        if self.op in SECOND_INPUTS:
            inputs += SECOND_INPUTS[self.op](self.workload, device)
        if self.op != LOSS:
            inputs[1:] = [tensor.to(torch.promote_types(x.dtype, torch.float32)) for tensor in inputs[1:]]
        learnt = 1 if self.op in ("roi_align", LOSS) else len(inputs)
        return [tensor.detach().requires_grad_(self.mode == "train" and i < learnt) for i, tensor in enumerate(inputs)]

    def gradient(self, inputs: Sequence[Tensor]) -> Tensor | None:
        return torch.randn_like(first(self.ours()(*inputs))) if self.mode == "train" else None

    def floor_bytes(self) -> int:
        """What must cross the memory bus."""
        function, (x, *coordinates) = self.on_meta()
        y = first(function(x, *coordinates))
        extra, pools = sum(tensor.nbytes for tensor in coordinates), "pool" in self.op or self.op == "downscale"
        read = (
            x.nbytes
            if pools or self.op in FUSED or self.arguments.get("antialias") or self.arguments.get("mode") == "area"
            else min(x.nbytes, y.nbytes)
        )
        if self.op == "interpolate" and self.arguments.get("mode") in FILTERED and not self.arguments.get("antialias"):
            read = min(x.nbytes, y.nbytes * (4 if "cubic" in self.arguments["mode"] else 2) ** (x.dim() - 2))
        total = read + y.nbytes + extra
        if self.mode == "train":
            total += (
                (min(x.nbytes, y.nbytes) if "pad" in self.op else y.nbytes)
                + x.nbytes
                + (1 if self.op == LOSS else 2) * extra
            )
            kind = self.arguments.get("kind", self.op)
            total += 2 * y.numel() * ("max" in kind) + (x.nbytes + y.nbytes) * kind.startswith("lp")
            total += read * (self.op in (*SAMPLERS, "local_response_norm", "deformable_attention", LOSS))
        return int(total)


def first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _rows(suite: str, workload: Any) -> list[Row]:
    if not isinstance(workload, dict) or not {"op", "shape"} <= workload.keys():
        raise WorkloadError('expected an object with "op" and "shape"')
    if unknown := workload.keys() - _FIELDS:
        raise WorkloadError(f"unknown field {min(unknown)!r}; the fields are {', '.join(sorted(_FIELDS))}")
    op, shape = workload["op"], workload["shape"]
    if op not in functional.__all__ or op == "affine_grid":
        raise WorkloadError(f'"op" must name a tritonops function of an image, got {op!r}')
    if not isinstance(shape, list) or len(shape) < 3 or not all(type(length) is int and length > 0 for length in shape):
        raise WorkloadError(f'"shape" must be [N, C, ...] in positive integers, got {shape!r}')
    if op == "grid_sample" and workload.get("grid", {}).get("kind") not in ("flow", "random", "patch"):
        raise WorkloadError('grid_sample needs "grid": {"kind": "flow", "random" or "patch", "size": [...]}')
    variants = ["fp32-nchw", "fp32-nhwc"] if op in SAMPLERS else ["fp32-nchw", "bf16-nchw", "bf16-nhwc"]
    has_layouts = len(shape) > 3 and shape[1] > 1 and op != "deformable_attention"
    variants = workload.get("variants", [name for name in variants if "nchw" in name or has_layouts])
    if not variants or not all(_VARIANT.fullmatch(variant) for variant in variants):
        raise WorkloadError(f'"variants" must be a list such as ["bf16-nhwc", "fp32-nchw-sliced"], got {variants!r}')
    modes = workload.get("modes", ["infer", "train"])
    if not modes or not set(modes) <= {"infer", "train"}:
        raise WorkloadError(f'"modes" must be a list of "infer" and "train", got {modes!r}')
    workload.setdefault("name", f"{op}-{'x'.join(map(str, shape))}")
    rows = [Row(suite, workload, variant, mode) for variant in variants for mode in modes]
    for row in rows[:1]:
        row.floor_bytes()  # runs the op's own checks
    return rows


def read_rows(paths: Iterable[Path], pattern: str = "") -> list[Row]:
    """The rows whose "name variant mode family" holds a match of the regular expression `pattern`."""
    rows: list[Row] = []
    for path in (Path(path).expanduser() for path in paths):
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise WorkloadError(f"{path} cannot be read as UTF-8 text: {error}") from error
        for number, line in enumerate(lines, 1):
            try:
                rows += _rows(path.stem, json.loads(line)) if line.strip() else []
            except json.JSONDecodeError as error:
                raise WorkloadError(f"{path}, line {number}: not JSON at column {error.colno}: {error.msg}") from error
            except (ValueError, TypeError, RuntimeError, LookupError, AttributeError) as error:
                raise WorkloadError(f"{path}, line {number}: {error}") from error
    try:
        rows = [row for row in rows if re.search(pattern, f"{row.label} {row.family}")]
    except re.error as error:
        raise WorkloadError(f"the filter {pattern!r} is not a regular expression: {error}") from error
    if not rows:
        raise WorkloadError(f"no workload matches the filter {pattern!r}" if pattern else "the file holds no workload")
    return rows


def run(function: Callable[..., Any], inputs: Sequence[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    """The result and, given its gradient, every input's."""
    with torch.set_grad_enabled(grad is not None):
        y = first(function(*inputs))
        return (
            (y,)
            if grad is None
            else (y.detach(), *torch.autograd.grad(y, [t for t in inputs if t.requires_grad], grad))
        )


def run_exactly(function: Callable[..., Any], inputs: Sequence[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    """`run` in float64 on the CPU."""
    doubles = [t.detach().to("cpu", torch.float64 if t.is_floating_point() else t.dtype).contiguous() for t in inputs]
    doubles = [double.requires_grad_(tensor.requires_grad) for double, tensor in zip(doubles, inputs, strict=True)]
    return run(function, doubles, None if grad is None else grad.cpu().double().contiguous())


def copies_for(nbytes: int) -> int:
    """Input sets to rotate through, so that none is still in the cache when its turn comes."""
    return min(max(math.ceil(400e6 / max(nbytes, 1)), 2), 16)
