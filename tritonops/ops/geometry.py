"""From a pooling call's arguments to its windows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops.ops.arguments import (
    MAX_ELEMENTS,
    MAX_WINDOW,
    ArgumentError,
    check_addressable,
    check_not_empty,
    check_rank,
    each_axis,
    integer,
    integers,
    is_sequence,
    one_of,
)
from tritonops.plans.axes import ceil_div
from tritonops.plans.pooling import Windows
from tritonops.runtime.buffers import is_channels_last
from tritonops.runtime.signatures import surely


def keeps_channels_last(input: Tensor, rank: int) -> bool:
    """An unbatched input has no such layout: its axis 1 is spatial."""
    return input.dim() >= rank + 2 and is_channels_last(input)


def _pooled_length(length: int, extent: int, stride: int, before: int, after: int, convention: str) -> int:
    if convention == "same":
        return ceil_div(length, stride)
    room = length + before + after - extent
    if convention == "valid":
        return room // stride + 1
    count = ceil_div(room, stride) + 1
    # "ceil" drops a last window that would start past the input.
    return count - 1 if convention == "ceil" and (count - 1) * stride >= length + before else count


def fixed_windows(
    input: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], pads: Any, convention: str
) -> Windows:
    """`pads` is a (before, after) pair per axis, "same_upper" or "same_lower"."""
    rank = len(kernel)
    size, befores, afters = [], [], []
    for axis, length in enumerate(input.shape[input.dim() - rank :]):
        extent = dilation[axis] * (kernel[axis] - 1) + 1
        if surely(extent > MAX_WINDOW):
            raise ArgumentError(f"kernel_size and dilation span {extent} elements, past the limit of {MAX_WINDOW}")
        if isinstance(pads, str):
            count = ceil_div(length, stride[axis])
            total = max((count - 1) * stride[axis] + extent - length, 0)
            before = total // 2 if pads == "same_upper" else total - total // 2
            after = total - before
        else:
            before, after = pads[axis]
            count = _pooled_length(length, extent, stride[axis], before, after, convention)
        if count < 1:
            raise ArgumentError(
                f"kernel_size {tuple(kernel)} with dilation {tuple(dilation)} is too large for an input of shape "
                f"{tuple(input.shape)} and its padding: the output size would be too small"
            )
        size.append(count)
        befores.append(before)
        afters.append(after)
    check_addressable("padding", input.shape[: input.dim() - rank], size)
    fields = map(tuple, (kernel, stride, dilation, befores, afters))
    return Windows(tuple(size), keeps_channels_last(input, rank), *fields)  # type: ignore[arg-type]


def torch_windows(
    input: Tensor, rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> Windows:
    check_rank("input", input, (rank + 1, rank + 2))
    check_not_empty(input, rank + 1)
    kernel = integers("kernel_size", kernel_size, rank, stretch=True)
    defaulted = stride is None or (is_sequence(stride) and len(stride) == 0)
    steps = kernel if defaulted else integers("stride", stride, rank, stretch=True)
    pads = integers("padding", padding, rank, 0, stretch=True)
    if any(pad > size // 2 for pad, size in zip(pads, kernel, strict=True)):
        raise ArgumentError(
            f"padding {pads} should be at most half of kernel_size {kernel}; tritonops.pool takes any padding"
        )
    spacing = integers("dilation", dilation, rank, stretch=True)
    return fixed_windows(input, kernel, steps, spacing, [(pad, pad) for pad in pads], "ceil" if ceil_mode else "valid")


def adaptive_windows(input: Tensor, rank: int, output_size: Any) -> Windows:
    check_rank("input", input, (rank + 1, rank + 2))
    check_not_empty(input, rank)
    sizes = zip(each_axis("output_size", output_size, rank), input.shape[input.dim() - rank :], strict=True)
    size = tuple(length if count is None else integer("output_size", count, 0, MAX_ELEMENTS) for count, length in sizes)
    check_addressable("output_size", input.shape[: input.dim() - rank], size)
    return Windows(size, keeps_channels_last(input, rank))


def pool_windows(input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, convention: str) -> Windows:
    check_rank("input", input, (3, 4, 5))
    one_of("convention", convention, ("valid", "ceil", "full", "same"))
    rank = input.dim() - 2
    check_not_empty(input, rank)
    if isinstance(padding, str):
        one_of("padding", padding, ("same_upper", "same_lower"))
        pads, padded = padding, True
    else:
        pads = [integers("padding", pad, 2, 0) for pad in each_axis("padding", padding, rank)]  # type: ignore[assignment]
        padded = any(pair != (0, 0) for pair in pads)
    spacing = integers("dilation", dilation, rank)
    steps = None if stride is None else integers("stride", stride, rank)
    if kernel_size is None:
        if padded or spacing != (1,) * rank:
            raise ArgumentError("global pooling (kernel_size=None) takes no padding or dilation")
        return adaptive_windows(input, rank, 1)
    if padded and convention == "same":
        raise ArgumentError(f'convention="same" takes no padding, got {padding!r}')
    kernel = integers("kernel_size", kernel_size, rank)
    return fixed_windows(input, kernel, steps or kernel, spacing, pads, convention)
