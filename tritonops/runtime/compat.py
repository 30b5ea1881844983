"""Every private name of torch's or Triton's that we use, each with what it buys.

Each is imported or read by name, so a release that drops one raises, and never gives a wrong result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import _C
from torch._C._dynamo import eval_frame, guards
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import TorchDispatchMode

INTERPRETED = bool(triton.knobs.runtime.interpret)

# The warm path. Each of these saves a call one to three microseconds over its public twin.
empty_on_gpu = guards._empty_strided_cuda  # type: ignore[attr-defined]
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # a CPU build of torch has neither
current_device: Any = getattr(_C, "_cuda_getDevice", None)
# Its `apply` is the bare C++ one. It also records on one level of torch.func alone, as a built-in op does.
BareFunction = _SingleLevelFunction


def node_class(name: str, base: Any) -> Any:
    """A subclass of our own whose backward the engine calls directly, and not through a search for `vjp`."""
    node: Any = type(name, (base,), {})
    node._backward_cls.apply = base.backward
    return node


def tensor_matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Compares types, shapes, strides, devices and dispatch keys, which include autocast, tracing and torch.func."""
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[attr-defined]


# State that has no public reader.
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
inside_torch_func = _C._are_functorch_transforms_active
running_backward_node = _C._current_autograd_node
next_node_number = _C._autograd._get_sequence_nr
is_profiling = functools.partial(getattr, profiler, "_is_profiler_enabled")
forward_ad_level = functools.partial(getattr, forward_ad, "_current_level")
# A profiler row that is an op. `record_function` would add a GPU row too, which sums of kernel time count twice.
profiler_row = _C._profiler._RecordFunctionFast


def node_number(node: Any) -> int:
    return node._sequence_nr()


def traces_before_dispatch() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)  # type: ignore[attr-defined]


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def innermost_function_mode() -> Any:
    return _C._get_function_stack_at(count - 1) if (count := function_mode_count()) else None


# Forward mode and torch.func for a torch.library op, which `register_autograd` does not give.
recording_one_level = enable_single_level_autograd_function
set_forward_mode = forward_ad._set_fwd_grad_enabled
compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def below_autograd(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for a node's forward. That turns both grad modes off, but outer transforms still have to record."""
    backward_mode, forward_mode = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def below(*arguments: Any) -> Any:
        with torch.set_grad_enabled(backward_mode), set_forward_mode(forward_mode), _C._AutoDispatchBelowAutograd():
            return function(*arguments)

    return below


# Dynamo. The public twins of the first three import it, which takes seconds.
class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def constant_to_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Dynamo calls `function` once, as it traces, and guards nothing that it reads."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled_alone[Function: Callable[..., Any]](function: Function) -> Function:
    """Dynamo traces `function` only as part of its caller. Called from eager code, it runs eagerly."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def dynamo_trace() -> Any:
    """An object that lives as long as the compilation of this thread's frame, or None."""
    return torch._guards.TracingContext.try_get()


def guard_compiled_code(module: str, *path: str) -> None:
    """The frame that Dynamo is compiling is reused only while `module.path` keeps its value."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import tls

    if (translator := getattr(tls, "current_tx", None)) is not None:
        source = translator.import_source(module)
        for name in path:
            source = AttrSource(source, name)
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


def inductor_pass(slot: str) -> Any:
    from torch._inductor import config

    return getattr(config, slot)


def set_inductor_pass(slot: str, graph_pass: Any, cacheable: dict[str, str]) -> None:
    """`cacheable` maps the functions that the pass puts into graphs to their versions."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch._inductor.custom_graph_pass import CustomGraphPass

    CustomGraphPass.register(type(graph_pass))
    settings = (
        (inductor, slot, graph_pass),
        (inductor, "unsafe_marked_cacheable_functions", inductor.unsafe_marked_cacheable_functions | cacheable),
        (dynamo, "skip_nnmodule_hook_guards", False),  # or a model with hooks would reuse its bare twin's code
    )
    for config, name, value in settings:
        setattr(config, name, value)
        config._config[name].default = value  # type: ignore[attr-defined]  # newer settings are per thread


def lift_recompile_limit() -> None:
    """For a benchmark, whose rows all compile one lambda."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 20


def uncompiled(module: torch.nn.Module) -> Any:
    """The module inside torch.compile's wrapper."""
    return getattr(module, "_orig_mod", module)


def set_hooks(module: torch.nn.Module, before: Any, after: Any) -> None:
    """Under one key for good. Dynamo guards on keys, so with new handles a model would compile anew each time."""
    if before not in module._forward_pre_hooks.values():
        module._forward_hooks_always_called[-1], module._forward_hooks[-1] = True, after
        module._forward_pre_hooks[-1] = before


def remove_hooks(module: torch.nn.Module, hooks: tuple[Any, ...]) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            module._forward_hooks_always_called.pop(key, None)
            del table[key]


def unregister(*libraries: torch.library.Library) -> None:
    """Now, and not when they are collected, which a reference cycle or a traceback can put off."""
    for library in libraries:
        library._destroy()


def leaves_of(value: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


@tl.core.builtin
def has_hopper(_semantic: Any = None) -> tl.constexpr:
    """In a kernel. `tl.target_info` asks the current GPU, where we also compile without one."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@contextlib.contextmanager
def interpreter_scalars() -> Iterator[Callable[[Any, str], tl.tensor]]:
    """Yields (value, type) -> a kernel argument. Left alone, the interpreter picks the type by the value."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def scalar(value: Any, kind: str) -> tl.tensor:
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(TensorHandle(np.array([value], f"{kind[0]}{dtype.itemsize}"), dtype), dtype)

    # It gives a scalar comparison its operands' type, which Triton 3.9 then refuses as a mask.
    splat = interpreter_builder.create_splat
    interpreter_builder.create_splat = lambda shape, value: splat(
        shape, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
    )
    try:
        yield scalar
    finally:
        del interpreter_builder.create_splat
