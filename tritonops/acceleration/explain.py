"""`explain`. Torch's calls run torch's kernels here, and the routes' own checks say where each would go."""

import collections
import contextlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritonops.acceleration import attention, models, scope
from tritonops.acceleration.aten_routes import ROUTES
from tritonops.acceleration.fused_loss import is_linear_by_sizes
from tritonops.acceleration.inductor import FORWARD_FUSES, why_inductor
from tritonops.acceleration.overrides import check_routed_data, served
from tritonops.acceleration.rehearsal import Rehearsal
from tritonops.acceleration.substitutes import COMPOSITES, NAMES, call_ours
from tritonops.ops.resize.filter_ops import filtered_resize
from tritonops.runtime import compat
from tritonops.runtime.call import Call
from tritonops.runtime.devices import why_not_ours
from tritonops.runtime.recording import intercepting, meta_as_gpu

_KERNEL_ROUTES = {route.op: route for route in ROUTES if not (route.level or route.only_prepares)}
_SPATIAL = re.compile(r"pool\dd|upsample_|grid_sampler|pixel_(un)?shuffle|im2col|col2im|pad\dd|roi_|deform_conv")


class Row(NamedTuple):
    call: str
    input: str
    output: str
    route: str  # "triton", "cudnn" or "torch"
    why: str
    compiled: str  # the route under torch.compile
    module: str = ""
    count: int = 1  # type: ignore[assignment]


class Explanation(str):
    """A table to print; `rows` holds it as data."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def _describe(value: Any) -> str:
    tensor = compat.tensors_in(value)[0]
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def _left(reason: object) -> Call:
    return Call(None, route="torch", reason=str(reason))


def _on_a_gpu(decide: Callable[..., Call], *arguments: Any) -> Call:
    """Where the tensors are elsewhere, meta ones stand in, and the reason says what a GPU would do."""
    elsewhere = why_not_ours(compat.tensors_in(arguments)[0].device)
    try:
        call = decide(
            *compat.map_tensors(lambda t: t.to("meta") if t.dim() > 1 else t, arguments) if elsewhere else arguments
        )
    except (ValueError, RuntimeError) as refusal:
        return _left(refusal)
    return call._replace(route="torch", reason=f"{elsewhere}; on a GPU: {call.route}") if elsewhere else call


def _checked(name: str, args: Any, kwargs: Any) -> Call:
    def settle(call: Call, tensors: tuple[Tensor, ...]) -> Call:
        check_routed_data(tensors)
        return call

    return call_ours(name, args, kwargs, settle)


class _Listing:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal, self.rows = rehearsal, collections.Counter[Row]()
        self._inside: list[Call] | None = None  # the aten routes of a call that is being listed
        self._fusible: Callable[[], Any] = lambda: None  # the last linear resize's result

    def _add(self, name: str, source: Any, result: Any, call: Call, compiled: str) -> None:
        why = call.reason or ("cuDNN serves this call" if call.route == "cudnn" else "we have a kernel for it")
        paths = [self.rehearsal.paths[module] for module in self.rehearsal.running if module in self.rehearsal.paths]
        row = Row(name, _describe(source), _describe(result), call.route, why, compiled, paths[-1] if paths else "")
        self.rows[row] += 1

    @contextlib.contextmanager
    def _as_one_call(self) -> Iterator[list[Call]]:
        self._inside = []
        try:
            yield self._inside
        finally:
            self._inside = None

    def direct(self, check: Any, call: Call, tensors: tuple[Tensor, ...]) -> Any:
        with self._as_one_call():
            result = call.perform(*tensors)
            self._add(check.__name__.removeprefix("check_"), tensors, result, call, call.route)
        return result

    def function(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._inside is not None:
            return func(*args, **kwargs)
        if func is F.cross_entropy and args and args[0] is self._fusible():
            advice = _left("call interpolate_cross_entropy, which stores no resized logits")
            self._add("cross_entropy", args, result := func(*args, **kwargs), advice, "triton, with its resize")
            return result
        if (name := NAMES.get(func)) is None:
            return func(*args, **kwargs)
        with self._as_one_call() as seen:
            result, tensors = func(*args, **kwargs), tuple(compat.tensors_in((args, kwargs)))
            inner, call = list(seen), _on_a_gpu(_checked, name, args, kwargs)
            left = call.op and why_inductor(name, call, tensors)
            compiled = (
                f"Inductor: {left}{', and its backward is ours' * (left == FORWARD_FUSES)}" if left else call.route
            )
            if name == "interpolate" and call.op and is_linear_by_sizes(call, tensors[0]):
                self._fusible = weakref.ref(result)
            self._add(
                name, tensors, result, call if call.route == "torch" else self._eager(name, call, inner), compiled
            )
        return result

    def _eager(self, name: str, call: Call, inner: list[Call]) -> Call:
        """What becomes of a call that we could serve, given the aten ops that torch made of it."""
        if name in COMPOSITES:
            if any(map(models.calls_composites, self.rehearsal.running)):
                return call
            return _left("only its pooling and padding are ours: no module's class names this function")
        if refused := [route for route in inner if route.route == "torch"]:
            return refused[0]
        is_rewritten = torch.are_deterministic_algorithms_enabled() and not inner
        if is_rewritten and (call.op is filtered_resize or getattr(call.attrs, "mode", "") == "replicate"):
            return _left("in deterministic mode torch writes it in Python: call ours by name")
        return call

    def aten(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Calls that go round torch.nn.functional, as in scripted code, and ops that we lack."""
        result, (name, _, overload) = func(*args, **kwargs), func.__name__.partition(".")
        if "backward" in name:
            return result
        if (route := _KERNEL_ROUTES.get(name)) and overload == "default":
            call = _on_a_gpu(served, route, args[route.tensors :], args[: route.tensors])
        elif _SPATIAL.search(name) and func.namespace != "tritonops" and self._inside is None:
            call = _left("we have no kernel for it")
        else:
            return result
        if self._inside is None:
            compiled = call.route if func.namespace == "torchvision" else "Inductor: not called through F"
            self._add(name.strip("_").removesuffix("_with_indices"), args, result, call, compiled)
        else:
            self._inside.append(call)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, listing: _Listing) -> None:
        super().__init__()
        self.listing = listing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.listing.function(func, args, kwargs or {})


class _AtenOps(compat.DispatchMode):
    def __init__(self, listing: _Listing) -> None:
        super().__init__()
        self.listing = listing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.listing.aten(func, args, kwargs or {})


def _forward(rehearsal: Rehearsal) -> None:
    """A model follows meta inputs there."""
    source, (inputs, keywords) = rehearsal.source, rehearsal.arguments()
    state = dict([*source.named_parameters(), *source.named_buffers()]) if rehearsal.is_model else {}
    if any(t.is_meta for t in compat.tensors_in((inputs, keywords))) and not all(t.is_meta for t in state.values()):
        torch.func.functional_call(source, {name: t.to("meta") for name, t in state.items()}, inputs, keywords)
    else:
        source(*inputs, **keywords)


def explain(model_or_function: Any, /, *inputs: Any, **keywords: Any) -> Explanation:
    """Runs one forward, and lists each spatial call: where it would run under `accelerate`, and why.

    Weights, buffers, random state and routing are left as they were.
    """
    from tabulate import tabulate

    with Rehearsal(model_or_function, inputs, keywords) as rehearsal:
        listing = _Listing(rehearsal)
        with rehearsal.watching(attention.fuse), scope.suspended(), meta_as_gpu():
            with intercepting(listing.direct), _AtenOps(listing), _Functions(listing):
                _forward(rehearsal)
        rows = [row._replace(count=count) for row, count in listing.rows.items()]
        for module, path in rehearsal.paths.items():
            if reason := attention.why_left(module):
                rows.append(Row("deformable_attention", "", "", "torch", f"kept, since {reason}", "torch", path))
    headers = ("module", "count", *Row._fields[:5], "under torch.compile")
    table = tabulate([(*row[6:], *row[:6]) for row in rows], headers, disable_numparse=True)
    explanation = Explanation(table if rows else "This step makes no spatial call.")
    explanation.rows = rows
    return explanation
