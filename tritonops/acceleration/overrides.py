"""Our kernels in torch's dispatcher, for as long as anything is enabled or accelerated."""

import collections
import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops.acceleration import inductor, scope
from tritonops.acceleration.aten_routes import ROUTES, Route
from tritonops.ops.arguments import FLOATS
from tritonops.ops.pool.pool_ops import indexed_max
from tritonops.ops.sample.sample_ops import sample_backward
from tritonops.runtime import compat
from tritonops.runtime.buffers import dense_strides
from tritonops.runtime.cache import cached
from tritonops.runtime.call import Call
from tritonops.runtime.devices import is_ours, may_skip_dispatcher
from tritonops.runtime.op import needs_node

_layouts: dict[Any, bool | None] = {}  # per op and kind of strides: whether torch's result is channels-last


def _left_to_torch(*_: Tensor) -> Any:
    """What the cache keeps for a call that we do not serve."""
    raise NotImplementedError


def _kind_of_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    order = sorted(range(len(shape)), key=strides.__getitem__)
    is_dense = [strides == dense_strides(shape, last) for last in (False, len(shape) > 2)]
    return *order, *is_dense, *(size == 1 for size in shape), *(stride == 0 for stride in strides)


def _torchs_layout(route: Route, call: Call, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> bool | None:
    """Whether torch's result would be channels-last, or None if it has strides that we do not write.

    The rule differs by op, device and release. So where it matters, torch's kernel shows us, once per kind of call.
    """
    assert call.op is not None
    shape = call.op.results(call.attrs, *route.ordered(tensors))[0].shape
    choices = {dense_strides(shape, last): last for last in (len(shape) > 2, False)}
    kinds = tuple(_kind_of_strides(tuple(tensor.shape), tensor.stride()) for tensor in tensors)
    is_planar = [t.stride() == dense_strides(t.shape) != dense_strides(t.shape, True) for t in tensors if t.dim() > 2]
    grows = [max(argument, default=0) > 0 for argument in arguments if isinstance(argument, list)]
    crops = route.op == "constant_pad_nd" and not grows[0]  # which keeps any order of strides
    if 0 in shape:
        return None
    if (len(choices) == 1 or (is_planar and all(is_planar))) and not crops:
        return False
    key = route.op, tensors[0].device.type, kinds, *grows, *(size == 1 for size in shape)
    if key not in _layouts:
        try:
            with scope.suspended(), torch.no_grad():
                result = getattr(getattr(torch.ops, route.library), route.op)(
                    *tensors[: route.tensors], *arguments, *tensors[route.tensors :]
                )
        except RuntimeError:  # as in deterministic mode, where torch has no result to match
            return call.attrs.channels_last
        _layouts[key] = choices.get(compat.tensors_in(result)[0].stride())
    return _layouts[key]


def check_routed_data(tensors: tuple[Tensor, ...]) -> None:
    if tensors[0].dtype not in FLOATS or any(t.device != tensors[0].device or t.numel() == 0 for t in tensors):
        raise ValueError("only floating-point data on one device is routed, and not if it is empty")


def served(route: Route, arguments: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Call:
    """Raises ValueError, with the reason, for a call that is torch's to run or to refuse."""
    check_routed_data(tensors)
    return route.check(*route.ordered(tensors), *arguments)


def _prepare(number: int, settings: tuple[Any, ...], tensors: tuple[Tensor, ...]) -> Callable[..., Any] | None:
    arguments, may_record, _deterministic = settings
    route = ROUTES[number]
    may_record |= not route.saves
    if route.level and not may_skip_dispatcher(tensors):
        return None
    if not is_ours(tensors[0]) or (route.level and not may_record and needs_node(*tensors)):
        return _left_to_torch
    try:
        # A device's kernel takes the dtypes that it is given, also where autocast has no rule for its op.
        sees_autocast = route.level or route.is_composite
        with contextlib.nullcontext() if sees_autocast else torch.autocast(tensors[0].device.type, enabled=False):
            call = served(route, arguments, tensors)
    except ValueError:
        return _left_to_torch
    op, attrs = call.op, call.attrs
    assert op is not None
    if hasattr(attrs, "channels_last"):
        if (last := _torchs_layout(route, call, arguments, tensors)) is None:
            return _left_to_torch
        attrs = attrs._replace(channels_last=last)
    count = len(op.inputs)  # a linear op's backward does not read its input
    run = (op.eager if route.level else op.bound)(attrs, route.ordered(tensors)[:count])
    if route.only_prepares:
        return lambda x: (getattr(torch.ops.aten, route.op)(run(x)[0], *arguments),)
    if op in (indexed_max, sample_backward):  # aten returns both outputs, and None for a gradient that is not wanted
        return lambda *inputs: (tuple([out if out.numel() else None for out in run(*route.ordered(inputs))]),)
    return run if count == len(tensors) else lambda grad, _input: run(grad)


def _kernel(route: Route, torchs: Any) -> Callable[..., Any]:
    count, ends_with_indices, is_above_autograd = route.tensors, route.ends_with_indices, bool(route.level)
    number, is_deterministic = ROUTES.index(route), torch.are_deterministic_algorithms_enabled

    def kernel(keys: Any, *args: Any) -> Any:
        if reach := scope.reach():
            tensors, arguments = (
                (args[:count] + args[-1:], args[count:-1]) if ends_with_indices else (args[:count], args[count:])
            )
            # Our node saves other tensors than torch's, which a checkpoint's recomputation has to match.
            may_record = is_above_autograd and reach == scope.NODES and not compat.has_saved_tensor_hooks()
            run = cached(_prepare, number, (arguments, may_record, is_deterministic()), tensors)
            if run is not None and run is not _left_to_torch:
                return run(*tensors)[0]
        return torchs.call_boxed(keys, *args)

    return kernel


class _Registration:
    """Knows who needs the routes. Either call may be repeated, which finishes one that Ctrl-C cut short."""

    def __init__(self) -> None:
        self._lock, self.holders = threading.RLock(), set[object]()
        self._libraries: list[torch.library.Library] = []
        # Another thread may still be inside a kernel when it is unregistered, so we keep the last ones alive.
        self._kernels: collections.deque[list[Any]] = collections.deque(maxlen=4)

    def acquire(self, holder: object) -> None:
        with self._lock:
            self.holders.add(holder)
            inductor.install()
            if not self._libraries:
                self._register()

    def release(self, holder: object) -> None:
        with self._lock:
            self.holders.discard(holder)
            if not self.holders:
                compat.unregister(*self._libraries)
                self._libraries = []

    def _register(self) -> None:
        devices = ("CUDA", "CPU") if compat.INTERPRETED else ("CUDA",)
        with contextlib.suppress(ImportError, RuntimeError):  # it may be missing, or built for another torch
            importlib.import_module("torchvision")  # now, or its kernels would later replace ours
        routes = [route for route in ROUTES if hasattr(getattr(torch.ops, route.library), route.op)]
        places = [(route, route.level + device) for route in routes for device in devices]
        places = [(route, key) for route, key in places if "cudnn" not in route.op or "CUDA" in key]
        kernels = functools.partial(
            map, lambda place: torch.library.get_kernel(f"{place[0].library}::{place[0].op}", place[1])
        )
        theirs = list(kernels(places))
        libraries = {route.library: torch.library.Library(route.library, "IMPL") for route in routes}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                for (route, key), torchs in zip(places, theirs, strict=True):
                    with contextlib.suppress(RuntimeError):  # someone else has overridden it, and keeps it
                        libraries[route.library].impl(
                            route.op, _kernel(route, torchs), key, with_keyset=True, allow_override=False
                        )
            self._kernels.append(list(kernels(places)))
            self._libraries = list(libraries.values())
        except BaseException:
            compat.unregister(*libraries.values())
            raise


registration = _Registration()
