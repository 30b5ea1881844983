"""Fast spatial operators for PyTorch on NVIDIA GPUs."""

import os
from typing import Any

from tritonops import functional, nn
from tritonops.acceleration.compare import compare
from tritonops.acceleration.explain import explain
from tritonops.acceleration.models import accelerate, disable, enable, restore
from tritonops.functional import *  # noqa: F403
from tritonops.runtime.op import before_planning

__version__ = "0.3.0"
__all__ = ["accelerate", "compare", "disable", "enable", "explain", "functional", "nn", "restore", "tune"]
__all__ += functional.__all__


def tune(
    source: Any, *inputs: Any, budget: float | None = None, table: Any = None, again: bool = False, **keywords: Any
) -> Any:
    """Sweeps kernel configs on this GPU, and records the winners in the user's tuning table.

    source: a workloads file, or a model or function to run as `compare` does, on `inputs` and `keywords`.
    budget: seconds after which to stop. A later sweep goes on from there, unless `again`.
    Returns every timing, as a list of `tuning.sweep.Trial`.
    """
    from tritonops.tuning.sweep import tune  # slow to import

    return tune(source, inputs, keywords, budget, table, again, "")


def _tune_first_use(*call: Any) -> None:
    if os.environ.get("TRITONOPS_TUNING") == "first-use":
        from tritonops.tuning.sweep import tune_first_use

        tune_first_use(*call)


before_planning.append(_tune_first_use)
