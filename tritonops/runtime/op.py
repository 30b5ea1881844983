"""One definition gives a primitive its torch.library op, fake, gradients, vmap rule and eager path."""

import contextlib
import functools
import marshal
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from tritonops.kernels.arithmetic import INTERPRETED
from tritonops.runtime import tables
from tritonops.runtime.buffers import Buffer, Layout, buffers_of, dense_strides
from tritonops.runtime.plan import Plan, allocator

Tensors = Sequence[Tensor]
Run = Callable[..., Tensors]

CACHE_SIZE = 4096
MAX_ELEMENTS = 2**38  # of a result: what one grid of programs can cover
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_LIBRARY = torch.library.Library("tritonops", "DEF")
_SCHEMA_TYPES = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}
_SPECIAL_KEYS = (
    "Negative",
    "Conjugate",
    "ZeroTensor",
    "Batched",
    "FuncTorchBatched",
    "FuncTorchGradWrapper",
    "Functionalize",
)
_SPECIAL = functools.reduce(
    lambda keys, name: keys.add(torch._C._parse_dispatch_key(name)),  # type: ignore[attr-defined]
    _SPECIAL_KEYS,
    torch._C.DispatchKeySet(torch._C.DispatchKey.Python),
)

# Everything that is decided once per signature: bound plans, and the calls that lead to them.
cache: dict[Any, Any] = {}
OPS: dict[Any, "Op"] = {}  # by their torch.library overloads


def remember(key: Any, value: Any) -> Any:
    if len(cache) >= CACHE_SIZE:
        cache.clear()  # atomic, unlike an eviction, and plans are cheap to make again
    cache[key] = value
    return value


def forget_tuning() -> None:
    """Has the next calls read the tuning tables again."""
    tables.tuned_for.cache_clear()
    cache.clear()


def is_traced() -> bool:
    """Whether a tracer, a dispatch mode or a torch.func transform has to see our ops."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()  # type: ignore[attr-defined]
    )


def surely(past_limit: bool) -> bool:
    """A test against a limit, which puts no bound on a symbolic size. Plans test again."""
    if not torch.compiler.is_compiling():
        return past_limit
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(past_limit)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply its memory."""
    return type(tensor) in PLAIN_TYPES and not (torch._C._dispatch_keys(tensor) & _SPECIAL).raw_repr()  # type: ignore[attr-defined]


def needs_graph(tensors: Tensors) -> bool:
    return forward_ad._current_level >= 0 or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


class Op:
    """A primitive. Subclass it, and make one instance; `op(attrs, *tensors)` returns a sequence.

    `Attrs` is a NamedTuple of everything but the tensors. A gradient rule reads `ctx.attrs`,
    `ctx.input_shape` (of the first tensor) and the tensors that `save` returned.
    """

    Attrs: ClassVar[Any]
    inputs: ClassVar[tuple[str, ...]] = ("input",)
    outputs: ClassVar[int] = 1
    differentiable: ClassVar[int] = 1  # how many outputs, from the first
    reuses_result: ClassVar[bool] = False  # `saved` ends with the first output, or None if that was overwritten
    per_sample: ClassVar[bool] = False  # axis 0 of every tensor is the batch; else leading axes are free

    def results(self, attrs: Any, *tensors: Any) -> Sequence[Layout]:
        """The outputs, from the inputs' shapes and dtypes."""
        raise NotImplementedError

    def build(self, plan: Plan, attrs: Any) -> None:
        raise NotImplementedError

    def save(self, attrs: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        raise NotImplementedError(f"{self.name} has no gradient")

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        """Tangents of the differentiable outputs."""
        raise NotImplementedError(f"{self.name} has no forward-mode derivative")

    def __init__(self, name: str) -> None:
        self.name = name
        parameters = [f"Tensor {tensor}" for tensor in self.inputs]
        parameters += [f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in self.Attrs.__annotations__.items()]
        returns = "Tensor" if self.outputs == 1 else f"({', '.join(['Tensor'] * self.outputs)})"
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.tritonops, name).default
        OPS[self.overload] = self
        self._apply = type(name.title().replace("_", ""), (_Node,), {"op": self}).apply  # type: ignore[attr-defined]
        for device in ("CUDA", "CPU") if INTERPRETED else ("CUDA",):
            _LIBRARY.impl(name, self._unpacked(lambda attrs, *tensors: self.bound(attrs, tensors)(*tensors)), device)
        _LIBRARY.impl(name, self._unpacked(self._autograd), "Autograd")
        torch.library.register_fake(self.overload, self._unpacked(self.fake), lib=_LIBRARY)
        torch.library.register_vmap(self.overload, self._vmap, lib=_LIBRARY)

    def __call__(self, attrs: Any, *tensors: Tensor) -> Tensors:
        if torch.compiler.is_dynamo_compiling() or is_traced() or not all(map(is_plain, tensors)):
            return self._dispatched(attrs, *tensors)
        return self.eager(attrs, tensors)(*tensors)

    def eager(self, attrs: Any, tensors: Tensors) -> Run:
        """The cheapest way to run on plain tensors like these: it skips torch's dispatcher."""
        run = self.bound(attrs, tensors)
        return functools.partial(self._apply, run, attrs) if self.differentiable and needs_graph(tensors) else run

    def plan(self, attrs: Any, inputs: Sequence[Buffer], tuned: Mapping[tables.Key, tables.Entry]) -> Plan:
        plan = Plan(inputs, self.results(attrs, *inputs), tuned)
        if any(output.numel > MAX_ELEMENTS for output in plan.outputs):
            raise ValueError(f"{self.name}: an output of shape {plan.outputs[0].shape} is past the limit of 2^38")
        if any(output.numel for output in plan.outputs):
            self.build(plan, attrs)
        return plan

    def bound(self, attrs: Any, tensors: Tensors) -> Run:
        # marshal tells 0.0 from -0.0, and finds a NaN again.
        key: tuple[Any, ...] = (self, marshal.dumps(tuple(attrs), 2))
        for t in tensors:
            key += (t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() & 15)
        if (run := cache.get(key)) is None:
            if os.environ.get("TRITONOPS_TUNING") == "first-use":
                from tritonops.bench.sweep import tune_first_use

                tune_first_use(self, attrs, tensors)
            device = tensors[0].device
            plan = self.plan(attrs, buffers_of(tensors), tables.tuned_for(gpu_name(device)))
            run = remember(key, plan.bind(device, allocator(device)))
        return run  # type: ignore[no-any-return]

    def _dispatched(self, attrs: Any, *tensors: Tensor) -> Tensors:
        result = self.overload(*tensors, *attrs)
        return (result,) if self.outputs == 1 else result  # type: ignore[no-any-return]

    def split(self, arguments: Sequence[Any]) -> tuple[Any, Tensors]:
        count = len(self.inputs)
        return self.Attrs(*[tuple(a) if isinstance(a, list) else a for a in arguments[count:]]), arguments[:count]

    def _unpacked(self, function: Run) -> Callable[..., Any]:
        """`function(attrs, *tensors)` in the dispatcher's calling convention."""

        def kernel(*arguments: Any) -> Any:
            attrs, tensors = self.split(arguments)
            results = function(attrs, *tensors)
            return results[0] if self.outputs == 1 else tuple(results)

        return kernel

    def fake(self, attrs: Any, *tensors: Tensor) -> Tensors:
        layouts = self.results(attrs, *tensors)
        return [
            tensors[0].new_empty_strided(shape, dense_strides(shape, last), dtype=dtype)
            for shape, dtype, last in layouts
        ]

    def _autograd(self, attrs: Any, *tensors: Tensor) -> Tensors:
        """Records the call as a built-in op does, on this level of torch.func alone.

        torch.library.register_autograd has no forward mode, and fails under torch.func.grad.
        """
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below(*tensors: Tensor) -> Tensors:
            # Function.apply turned both modes off, but outer transforms still have to record.
            with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
                with torch._C._AutoDispatchBelowAutograd():
                    return self._dispatched(attrs, *tensors)

        if not (self.differentiable and needs_graph(tensors)):
            return below(*tensors)
        with enable_single_level_autograd_function():
            return self._apply(below, attrs, *tensors)  # type: ignore[no-any-return]

    def _vmap(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        attrs, tensors = self.split(arguments)
        size = info.batch_size
        tensors = [
            t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(tensors, dims, strict=False)
        ]
        if self.per_sample:
            samples = tensors[0].shape[1]
            results = self._dispatched(attrs, *[t.flatten(0, 1) for t in tensors])
            results = [result.unflatten(0, (size, samples)) for result in results]
        else:
            results = self._dispatched(attrs._replace(channels_last=False), *tensors)
        return (results[0], 0) if self.outputs == 1 else (tuple(results), (0,) * self.outputs)


def _keep_result(ctx: Any, result: Tensor) -> Tensor:
    """A result to save that a later in-place op may overwrite, as it may after torch's own op."""
    if is_traced() or not is_plain(result):
        ctx.witness = None
        return result.clone()  # a compiler drops the copy
    ctx.witness, ctx.version = result.detach(), result._version
    ctx.witness.data = result.new_empty(0)  # keeps the version counter, and not the memory
    return result.data


class _Node(_SingleLevelFunction):
    """The autograd node of any Op. This base class's `apply` is the bare C++ one."""

    op: ClassVar[Op]

    @classmethod
    def forward(cls, ctx: Any, run: Run, attrs: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        op, outputs = cls.op, tuple(run(*tensors))
        ctx.attrs, ctx.input_shape = attrs, tensors[0].shape
        saved = op.save(attrs, tensors, outputs)
        if op.reuses_result:
            saved = (*saved, _keep_result(ctx, outputs[0]))
        if saved:
            ctx.save_for_backward(*saved)
            if forward_ad._current_level >= 0:
                ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        if op.outputs > op.differentiable:
            ctx.mark_non_differentiable(*outputs[op.differentiable :])
        return outputs

    @classmethod
    def backward(cls, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op = cls.op
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(op.inputs))
        saved = ctx.saved_tensors
        if op.reuses_result and ctx.witness is not None and ctx.witness._version != ctx.version:
            saved = (*saved[:-1], None)
        return None, None, *op.backward(ctx, saved, *grads[: op.differentiable])

    @classmethod
    def jvp(cls, ctx: Any, _run: None, _attrs: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        op = cls.op
        # An outer jvp must see this one, while this level's tangents must not feed themselves.
        nested = torch._C._are_functorch_transforms_active()
        with forward_ad._set_fwd_grad_enabled(True) if nested else contextlib.nullcontext():
            saved = [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
            return *op.jvp(ctx, saved, *tangents), *(None,) * (op.outputs - op.differentiable)


class LinearOp(Op):
    """A linear map on the trailing axes. With `transposed` flipped and the input's `size` it is its
    own adjoint, so derivatives of every order come from one plan builder."""

    def results(self, attrs: Any, *tensors: Any) -> Sequence[Layout]:
        return (resized(tensors[0], attrs),)

    def adjoint(self, attrs: Any, size: tuple[int, ...]) -> Any:
        return attrs._replace(size=size, transposed=not attrs.transposed)

    def linear_part(self, attrs: Any) -> Any:
        return attrs

    def backward(self, ctx: Any, saved: Tensors, *grads: Any) -> Sequence[Tensor | None]:
        return self(self.adjoint(ctx.attrs, input_size(ctx)), grads[0])

    def jvp(self, ctx: Any, saved: Tensors, *tangents: Any) -> Sequence[Tensor | None]:
        return self(self.linear_part(ctx.attrs), tangents[0])


def input_size(ctx: Any) -> tuple[int, ...]:
    """The input's lengths on the axes that `attrs.size` names."""
    return tuple(ctx.input_shape[len(ctx.input_shape) - len(ctx.attrs.size) :])


def resized(tensor: Any, attrs: Any) -> Layout:
    """`tensor` with `attrs.size` on its trailing axes."""
    leading = tuple(tensor.shape[: len(tensor.shape) - len(attrs.size)])
    return Layout((*leading, *attrs.size), tensor.dtype, attrs.channels_last)


def wants_higher_order() -> bool:
    """In a gradient rule: whether its result may itself be differentiated."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0
