"""Fast spatial operators for PyTorch on NVIDIA GPUs."""

from typing import Any

from tritonops import functional, nn
from tritonops.acceleration.explain import explain
from tritonops.acceleration.models import accelerate, restore
from tritonops.functional import *  # noqa: F403

__version__ = "0.2.3"
__all__ = ["accelerate", "explain", "functional", "nn", "restore", "tune"]
__all__ += functional.__all__


def tune(source: Any, *inputs: Any, budget: float | None = None, table: Any = None, again: bool = False) -> Any:
    """Sweeps kernel configs on this GPU, and records the winners in the user's tuning table.

    source: a workloads file, or a model to run on `inputs` (backward too, where there is one).
    budget: seconds after which to stop. A later sweep goes on from there, unless `again`.
    Returns every timing, as a list of `bench.sweep.Trial`.
    """
    from tritonops.bench.sweep import tune  # slow to import

    return tune(source, inputs, budget, table, again, "")
