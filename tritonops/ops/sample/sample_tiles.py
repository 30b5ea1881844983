"""How the sampler's threads lie over pixels and channels."""

import itertools
import math
from typing import NamedTuple

import triton

from tritonops.engines.axes import type_tag
from tritonops.runtime.buffers import Buffer
from tritonops.runtime.plan import Plan, config

# A lane owns ROWS pixels down a column, and takes CHANNELS at a time. With MERGE, taps that meet
# are added up before the atomics.
_LANE_TILES = [*itertools.product((1, 2), (1, 2, 4), [4]), (4, 1, 4), (4, 2, 4), (4, 4, 2), (8, 2, 4)]
CONFIGS = [
    config(warps, CHANNELS=channels, ROWS=rows, MERGE=merge)
    for channels, rows, warps in _LANE_TILES
    for merge in (0, 1)
]
# With PIXELS, threads lie across the channels of a channels-last input, and a program has so many lanes.
CONFIGS += [
    config(CHANNELS=channels, PIXELS=held // channels, ROWS=rows, MERGE=merge)
    for channels in (4, 8, 16, 32, 64)
    for held, rows, merge in [(512, 1, 0), (1024, 1, 0), (512, 2, 0), (512, 2, 1), (512, 4, 1)]
]


class Sampling(NamedTuple):
    size: tuple[int, ...]
    channels_last: bool  # of the result, or of the data's gradient
    source: str  # "grid" | "theta" | "flow"
    mode: str
    padding: str
    align_corners: bool
    orders: tuple[int, ...]
    wants_input: bool = False
    wants_coordinates: bool = False
    deterministic: bool = False


def choose_tile(
    plan: Plan, x: Buffer, layout: str, name: str, attrs: Sampling, taps: int, scatters: bool
) -> triton.Config:
    """layout: "planar", "channels-last", "staged" (planar, copied to channels-last) or "scattered" (a list)."""
    channels, tall = x.shape[1], attrs.size[-2] >= 16
    covering = min(triton.next_power_of_2(channels), 64)
    by_channel = layout in ("channels-last", "staged") and channels >= 4
    merges = scatters and attrs.mode == "bilinear"

    def fits(choice: triton.Config) -> bool:
        sizes, threads = choice.kwargs, 32 * choice.num_warps
        across = "PIXELS" in sizes
        least = min(covering, 32) if across else covering if covering <= 4 else 1
        held = math.prod((sizes["CHANNELS"], sizes.get("PIXELS", threads), sizes["ROWS"], taps)) // threads
        needs = (
            across == by_channel or (layout == "channels-last" and channels < 8),
            least <= sizes["CHANNELS"] <= covering,
            merges or not sizes["MERGE"],
            tall or sizes["ROWS"] == 1,
            held <= 64,
        )
        return all(needs)

    rows = 2 if tall and layout != "staged" and taps <= (4 if by_channel else 8) else 1
    if by_channel:
        width = min(covering, 32)
        held = 1024 if rows == 1 and taps <= 4 and name == "forward" else 512
        default = config(CHANNELS=width, PIXELS=held // width, ROWS=rows, MERGE=int(merges and rows > 1))
    elif layout == "scattered":  # one plane at a time stays in the cache
        default = config(CHANNELS=1, ROWS=1, MERGE=int(merges))
    else:
        default = config(CHANNELS=min(covering, 4), ROWS=rows, MERGE=int(merges))
    kind = f"{name} {attrs.source} {attrs.mode} {len(attrs.size)}d {layout}"
    return plan.choose("sampler", f"{kind} {type_tag(x)} channels={covering}{' tall' * tall}", CONFIGS, default, fits)
