"""The one way from a call to its launch: what is settled on a cold call is looked up on a warm one."""

import threading
from collections.abc import Callable, Sequence
from marshal import dumps
from typing import Any

from torch import Tensor, is_grad_enabled

from tritonops.runtime import tables
from tritonops.runtime.buffers import VECTOR_BYTES
from tritonops.runtime.compat import dispatch_mode_count, forward_ad_level, tensor_matcher

MOST_KEYS = 4096
MOST_VARIANTS = 8  # per key: shapes of one size, strides, dtypes, devices and alignments

Run = Callable[..., Sequence[Tensor]]
Prepare = Callable[[Any, tuple[Any, ...], tuple[Tensor, ...]], Run | None]

runs: dict[Any, tuple[tuple[Callable[..., bool], int, Run], ...]] = {}
_lock = threading.RLock()


def _is_plain_python(value: Any) -> bool:
    """marshal takes a numpy number for its bytes, so that uint8 255 and int8 -1 would share a key."""
    if type(value) in (tuple, list):
        return all(map(_is_plain_python, value))
    return value is None or type(value) in (bool, int, float, str)


def cached(prepare: Prepare, owner: Any, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Run | None:
    """`prepare(owner, arguments, tensors)`, once for all calls alike. None if the call cannot be kept."""
    try:
        # marshal is quick, takes lists, tells 2 from 2.0 and 0.0 from -0.0, and finds a NaN again.
        key = (
            prepare, owner, dumps(arguments, 2), tensors[0].numel(), tensors[-1].numel(),
            is_grad_enabled(), forward_ad_level(), dispatch_mode_count(),
        )  # fmt: skip
        variants = runs.get(key, ())
    except (ValueError, TypeError, AttributeError, RuntimeError):  # exotic arguments, or no tensors of fixed shapes
        return None
    for matches, unaligned, run in variants:
        if matches(*tensors):
            found = 0
            for tensor in tensors:
                address = tensor.data_ptr()
                if address <= tensor.storage_offset() * VECTOR_BYTES and tensor.numel():
                    return prepare(owner, arguments, tensors)  # its storage was freed, which that reports
                found += found + (address % VECTOR_BYTES != 0)
            if found == unaligned:
                return run
    if not _is_plain_python(arguments) or (prepared := prepare(owner, arguments, tensors)) is None:
        return None
    unaligned = sum((tensor.data_ptr() % VECTOR_BYTES != 0) << i for i, tensor in enumerate(reversed(tensors)))
    with _lock:
        runs[key] = ((tensor_matcher(*tensors), unaligned, prepared), *variants[: MOST_VARIANTS - 1])
        if len(runs) > MOST_KEYS:
            del runs[next(iter(runs))]
    return prepared


def forget_tuning() -> None:
    """Has the next calls read the tuning tables again."""
    with _lock:
        tables.tuned_for.cache_clear()
        runs.clear()
