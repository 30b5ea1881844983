"""How the reduction kernel's threads lie over outputs and taps."""

import math
from typing import NamedTuple

import triton

from tritonops.engines.axes import WHOLE
from tritonops.engines.indexing import Rule
from tritonops.engines.task import Task
from tritonops.runtime.buffers import VECTOR_BYTES
from tritonops.runtime.plan import config

# TAPS: how many taps of a window a program reads at once. HELD: elements per thread.
CONFIGS = [
    config(warps, TAPS=taps, HELD=held)
    for taps in (1, 4, 16, 32, 64, 256, 512, 1024)
    for held, warps in ((4, 4), (8, 4), (16, 4), (4, 8), (8, 8), (8, 16))
    if 32 * warps * held >= taps
]
UNROLL = 4  # tiles that one turn of the loop loads, unless a config says


def _roomy(warps: int, taps: int, held: int, unroll: int) -> triton.Config:
    """Short of REGISTERS, the assembler makes a turn's loads wait for each other."""
    return config(warps, TAPS=taps, HELD=held, UNROLL=unroll, REGISTERS=128)


CONFIGS += [_roomy(warps, taps, 4, 8) for warps, taps in ((4, 32), (4, 64), (4, 512), (8, 1024))]
CONFIGS += [_roomy(4, 16, 8, UNROLL), _roomy(16, 64, 8, UNROLL)]


class Tile(NamedTuple):
    place: str  # this and `length` name the class of shapes
    length: str
    default: triton.Config
    vector: int = 1  # outputs per lane
    width: int = 1  # of aligned loads
    ragged: int = 0  # see ReduceSpec


def along_rows(task: Task, rule: Rule, longest: int, is_partial: bool) -> Tile:
    """Few rows want each read in one turn. Many want several turns, which pay for adding up the threads."""
    if is_partial:  # too short a time to be worth more than one kernel
        return Tile("inner few", "short", config(TAPS=64, HELD=4))
    source, rows, full = task.source, task.target.numel, VECTOR_BYTES // task.source.dtype.itemsize
    medium = 1024 if rows >= 4096 else 512 if len(task.axes) > 1 else 256
    bounds = (16 if rule == WHOLE else 64, 128, medium, 4096 if rows >= 1024 else 1024)
    size = sum(longest > bound for bound in bounds)
    length = ("tiny", "short", "medium", "long", "huge")[size]
    default = config(8 if size >= 3 else 4, TAPS=4 << 2 * size, HELD=4)
    many = size == 3 and rows >= 8192  # only these long rows gain enough from a kernel without ragged ends
    is_row = len(task.axes) == source.strides[-1] == rule.dilation == 1 and source.aligned
    is_aligned = is_row and rule == WHOLE and source.vector == full and longest >= 64 and (size < 2 or many)
    if many:
        default = config(TAPS=64 if task.target_codes and full > 4 else 512, HELD=4)
    elif rule == WHOLE and size == 4:
        default = _roomy(4, 512, 4, 8) if task.target_codes else _roomy(8, 1024, 4, 8)
    elif rule == WHOLE and size == 2 and full == 4:
        default = _roomy(4, 64, 4, 8)
    place = "inner few" if size == 3 and not many else "inner"
    if is_aligned:
        return Tile(place, length, default, width=full)
    return Tile(place, length, default, ragged=full * (is_row and size >= 2))


def down_columns(task: Task, rule: Rule, longest: int) -> Tile:
    columns, full = task.target.shape[-1], VECTOR_BYTES // task.source.dtype.itemsize
    vector, megabytes = math.gcd(full, columns), task.source.numel * task.source.dtype.itemsize // 2**20
    few = task.target.numel < full << 15  # the outputs alone cannot keep enough loads in flight
    if rule != WHOLE:  # its sizes change with every shape, so it gets fewer classes, and fewer kernels
        vector, few = 1 if columns % full else full, few and longest > 64
        length = "long" if longest > 64 else "tiny"
        default = config(TAPS=32 if few else 4 if vector == 1 else 1, HELD=4)
    elif not few or longest <= 16:
        length, default = "tiny" if longest <= 16 else "short", config(TAPS=4 if few else 1, HELD=4)
    elif columns < 8 and longest > 256:
        length, default = "narrow", config(8, TAPS=256, HELD=4)
    elif megabytes < 8:
        length, default = "short", config(TAPS=32, HELD=4)
    elif vector == 8 and megabytes >= 64 and longest > 1024:
        length, default = "long", config(16 if task.reduction.kind == "max" else 8, TAPS=64, HELD=8)
        default = _roomy(16, 64, 8, UNROLL) if task.target_codes else default
    else:
        length, default = "medium", config(TAPS=16, HELD=4) if vector >= 4 else _roomy(4, 16, 8, UNROLL)
    return Tile("outer" + " few" * few, length, default, vector, vector)
