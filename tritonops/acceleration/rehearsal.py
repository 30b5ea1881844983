"""Running a user's model or function again and again, and leaving no trace: for `explain`, `compare` and `tune`."""

import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from tritonops.acceleration import models
from tritonops.runtime import compat


def _random_state() -> Callable[[], None]:
    """Returns what puts it back."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def put_back() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)

    return put_back


def _leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    nodes: list[Any] = list({output.grad_fn for output in outputs} - {None})
    seen = {None, *nodes}
    for node in nodes:
        nodes += (found := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= found
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _state_of(model: nn.Module) -> list[Any]:
    return [*model.parameters(), *model.buffers()]


class Rehearsal(contextlib.ExitStack):
    """While this is open, routing is off. On exit, tensors, gradients, random state and routing are as they were.

    A function's models are found as it calls them, under `watching`.
    """

    def __init__(self, source: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        super().__init__()
        if not callable(source):
            raise TypeError(f"model must be a torch.nn.Module or a function, got {type(source).__name__}")
        self.is_model = isinstance(source, nn.Module)
        if self.is_model and (
            lazy := [t for t in _state_of(source) if bool(is_lazy(t))]
        ):  # a first call shapes its copy
            source = copy.deepcopy(source, {id(t): type(t)(t.requires_grad, t.device, t.dtype) for t in lazy})
        self.source, self.models = source, list[nn.Module]()
        self.inputs, self.keywords = compat.map_tensors(
            lambda t: t if t.is_leaf else t.detach().requires_grad_(), (tuple(inputs), dict(keywords))
        )
        self.paths: dict[nn.Module, str] = {}
        self.running: list[nn.Module] = []  # from the outermost module inward
        self._values: dict[Tensor, Tensor | None] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._seeds: dict[Any, Tensor] = {}

    def __enter__(self) -> "Rehearsal":
        self._rewind_randomness = _random_state()
        self.callback(self.rewind)
        self.enter_context(models.switched(False))
        self._keep(compat.tensors_in((self.inputs, self.keywords)))
        if isinstance(owner := self.source if self.is_model else getattr(self.source, "__self__", None), nn.Module):
            self._adopt(owner, "")
        return self

    def _keep(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._values and not is_lazy(tensor):
                self._values[tensor] = None if tensor.is_meta else tensor.detach().to("cpu", copy=True)
                if tensor.requires_grad and tensor.is_leaf:
                    self.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None

    def _adopt(self, model: nn.Module, name: str) -> None:
        self.models.append(model)
        self.enter_context(models.set_aside(model))
        self._keep(_state_of(model))
        for path, module in model.named_modules(prefix=name):
            self.paths.setdefault(module, ".".join(part for part in path.split(".") if part != "_orig_mod"))
            self._buffers += [(module, *item) for item in module.named_buffers(recurse=False) if not is_lazy(item[1])]
            if isinstance(module, nn.DataParallel):  # its other threads would go unseen
                self.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = module.device_ids[:1]

    @torch.no_grad()
    def rewind(self) -> None:
        """The next step starts as the first did."""
        self._rewind_randomness()
        for module, name, buffer in self._buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for tensor, value in self._values.items():
            if value is not None and not torch.equal(tensor.cpu(), value):
                tensor.data = (tensor.data if tensor.shape == value.shape else tensor.new_empty(value.shape)).copy_(
                    value
                )

    @contextlib.contextmanager
    def watching(self, prepare: Callable[[nn.Module], Any] = lambda _: None) -> Iterator[None]:
        """Compiled code runs eagerly, `running` follows the modules, and `prepare` gets each before it runs."""
        for module in self.paths:
            prepare(module)

        def enter(module: nn.Module, _inputs: Any) -> None:
            if module not in self.paths and not self.running:
                self._adopt(module, type(compat.uncompiled(module)).__name__)
                for part in module.modules():
                    prepare(part)
            self.running.append(module)

        def leave(*_: Any) -> None:
            self.running.pop()

        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield
        models.disable()  # ends a forward that lost its hooks as it began
        self._keep([tensor for model in self.models for tensor in _state_of(model)])  # those that were lazy

    @contextlib.contextmanager
    def routed(self) -> Iterator[None]:
        """Its models are accelerated, and a function runs under `enable` too."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(models.switched(not self.is_model))
            for model in self.models:
                undo.callback(models.restore, models.accelerate(model))
            yield

    def _seed(self, place: int, output: Tensor) -> Tensor:
        """An output's gradient: the same in every step."""
        if (key := (place, output.shape, output.dtype)) not in self._seeds:
            seed, generator = torch.ones_like(output), torch.Generator(output.device).manual_seed(place)
            self._seeds[key] = seed.normal_(generator=generator) if output.dim() else seed
        return self._seeds[key]

    def step(self, finds_leaves: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """(outputs, gradients). Unless a model is in eval mode, it goes back from a `loss`, or else all outputs."""
        torch.clear_autocast_cache()
        with torch.set_grad_enabled(torch.is_grad_enabled() and (not self.is_model or self.source.training)):
            result = self.source(*self.inputs, **self.keywords)
        outputs, loss = compat.tensors_in(result), result.get("loss") if isinstance(result, Mapping) else None
        ends = [end for end in ([loss] if isinstance(loss, Tensor) else outputs) if end.requires_grad]
        if finds_leaves:
            self._keep(_leaves_behind(ends))
        if ends:
            with torch.autocast(ends[0].device.type, enabled=False):
                torch.autograd.backward(ends, [self._seed(*pair) for pair in enumerate(ends)])
        leaves = [tensor for tensor in self._values if tensor.is_leaf and tensor.grad is not None]
        gradients: list[Any] = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return [output.detach() for output in outputs], gradients
