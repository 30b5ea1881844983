"""Which calls are routed: all under `enable`, or those of an accelerated module's forward and of its backward.

A scope decides only speed. Any mix of our kernels and torch's gives the right result.
"""

import bisect
import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from tritonops.acceleration.substitutes import Composites
from tritonops.runtime import compat

# How far routing reaches: our KERNELS under torch's autograd nodes, or our own NODES too.
OFF, KERNELS, NODES = range(3)
_MOST_SPANS = 4096

enabled = False
# Models pickled by 0.2 name these two.
run_in_scope = run_watched = None


class _Forward(NamedTuple):
    """A running call of an accelerated module."""

    frame: FrameType
    module_id: int
    first_node: int
    mode: Composites | None


class _Thread(threading.local):
    is_inside = is_suspended = False

    def __init__(self) -> None:
        self.forwards: list[_Forward] = []


thread = _Thread()
_spans: list[tuple[int, int]] = []  # of the numbers of autograd nodes that accelerated modules made; sorted
_accelerated_traces: weakref.WeakSet[Any] = weakref.WeakSet()


def _remember_nodes(first: int, end: int) -> None:
    if first < end:
        bisect.insort(_spans, (first, end))
        del _spans[:-_MOST_SPANS]


def _end_forward() -> None:
    forward, thread.is_inside = thread.forwards[-1], len(thread.forwards) > 1
    if forward.mode is not None:
        forward.mode.close()
    thread.forwards.pop()
    if not thread.forwards:
        _remember_nodes(forward.first_node, compat.next_node_number())


def is_in_forward() -> bool:
    """Ctrl-C skips a module's last hook, so a forward counts only while its frame is on the stack."""
    while thread.forwards:
        frame, wanted = sys._getframe(1), thread.forwards[-1].frame
        while frame is not wanted and frame is not None:
            frame = frame.f_back  # type: ignore[assignment]
        if frame is wanted:
            return True
        _end_forward()
    return False


def reach() -> int:
    if thread.is_suspended:
        return OFF
    # CPython's collector tracks a frame only once it has ended, which spares most calls a walk up the stack.
    if thread.is_inside and (not gc.is_tracked(thread.forwards[-1].frame) or is_in_forward()):
        return NODES
    if not enabled and _spans and (node := compat.running_backward_node()) is not None:
        number = compat.node_number(node)
        place = bisect.bisect(_spans, (number + 1,))
        if place and number < _spans[place - 1][1]:
            if is_grad_enabled():  # a recomputation or a higher derivative: the node that was just made is ours too
                _remember_nodes(compat.next_node_number() - 1, compat.next_node_number())
            return KERNELS
    return KERNELS if enabled else OFF


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    earlier, thread.is_suspended = thread.is_suspended, True
    try:
        yield
    finally:
        thread.is_suspended = earlier


@compat.constant_to_dynamo
def _mark_trace() -> bool:
    _accelerated_traces.add(compat.dynamo_trace())
    return True


def routes_compiled_graph() -> bool:
    """For the graph that is being compiled, whose code is then reused only where the answer would be the same."""
    if (trace := compat.dynamo_trace()) is not None and trace in _accelerated_traces:
        return True
    compat.guard_compiled_code(__name__, "enabled")
    compat.guard_compiled_code(__name__, "thread", "is_inside")
    return enabled or thread.is_inside


def _begin_forward(module: nn.Module, with_composites: bool) -> None:
    if thread.forwards:
        is_in_forward()  # forgets any that was interrupted
    mode = Composites.open() if with_composites else None
    thread.forwards.append(_Forward(sys._getframe(2), id(module), compat.next_node_number(), mode))
    thread.is_inside = True


# Users' pickles name the three hooks.
@compat.never_compiled_alone
def enter(module: nn.Module, _inputs: Any) -> None:
    _mark_trace() if is_dynamo_compiling() else _begin_forward(module, False)


@compat.never_compiled_alone
def enter_with_composites(module: nn.Module, _inputs: Any) -> None:
    _mark_trace() if is_dynamo_compiling() else _begin_forward(module, True)


@compat.never_compiled_alone
def leave(module: nn.Module, _inputs: Any, _result: Any) -> None:
    if not is_dynamo_compiling():
        for depth in range(len(thread.forwards) - 1, -1, -1):
            if thread.forwards[depth].module_id == id(module):
                while len(thread.forwards) > depth:
                    _end_forward()
                break
