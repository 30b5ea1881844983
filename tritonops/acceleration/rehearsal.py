"""Running a user's model or function again and again, and leaving no trace: for `explain`, `compare` and `tune`."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from tritonops.acceleration import models
from tritonops.acceleration.snapshot import Snapshot
from tritonops.runtime import compat


def _leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    nodes: list[Any] = list({output.grad_fn for output in outputs} - {None})
    seen = {None, *nodes}
    for node in nodes:
        nodes += (found := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= found
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _tensors_held(value: Any, depth: int = 2) -> Iterator[Tensor]:
    """Also those in objects such as dataclasses, which torch does not look into."""
    for leaf in compat.leaves_of(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth and not callable(leaf):
            slots = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
            yield from _tensors_held([*getattr(leaf, "__dict__", {}).values(), *slots], depth - 1)


def _spared_if_lazy(model: nn.Module) -> nn.Module:
    """A first call shapes lazy tensors for good, so such a model's copy takes it."""
    lazy = [t for t in (*model.parameters(), *model.buffers()) if bool(is_lazy(t))]
    return copy.deepcopy(model, {id(t): type(t)(t.requires_grad, t.device, t.dtype) for t in lazy}) if lazy else model


class _BeforeBackward(TorchFunctionMode):
    def __init__(self, listener: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            self.listener(compat.tensors_in(args[0]))
        return func(*args, **(kwargs or {}))


class Rehearsal(contextlib.ExitStack):
    """While this is open, routing is off. On exit, tensors, gradients, random state and routing are as they were.

    A function's models are found as it calls them, under `watching`.
    """

    def __init__(self, source: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        super().__init__()
        if not callable(source):
            raise TypeError(f"model must be a torch.nn.Module or a function, got {type(source).__name__}")
        self.is_model = isinstance(source, nn.Module)
        self.source: Any = _spared_if_lazy(source) if isinstance(source, nn.Module) else source
        self.models: list[nn.Module] = []
        self.paths: dict[nn.Module, str] = {}
        self.running: list[nn.Module] = []  # from the outermost module inward
        self._arguments = tuple(inputs), dict(keywords)
        # A backward must stop at these inputs, or it would free the user's graph.
        self._cut = {t: t.detach().requires_grad_() for t in compat.tensors_in(self._arguments) if not t.is_leaf}
        self._seeds: dict[Any, Tensor] = {}
        self._has_own_backward = False

    def __enter__(self) -> "Rehearsal":
        self.snapshot = self.enter_context(Snapshot())
        self.enter_context(models.switched(False))
        self.snapshot.keep(self._cut.get(tensor, tensor) for tensor in compat.tensors_in(self._arguments))
        if isinstance(owner := self.source if self.is_model else getattr(self.source, "__self__", None), nn.Module):
            self._adopt(owner, "")
        return self

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For one step. An input that was cut from its graph is a copy, which a model may change in place."""
        if not self._cut:
            return self._arguments
        copies = {tensor: leaf.clone() for tensor, leaf in self._cut.items()}
        return compat.map_tensors(lambda tensor: copies.get(tensor, tensor), self._arguments)

    def _adopt(self, model: nn.Module, name: str) -> None:
        self.models.append(model)
        self.enter_context(models.set_aside(model))
        self.snapshot.keep_model(model)
        for path, module in model.named_modules(prefix=name):
            self.paths.setdefault(module, ".".join(part for part in path.split(".") if part != "_orig_mod"))
            if isinstance(module, nn.DataParallel):  # its other threads would go unseen
                self.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = module.device_ids[:1]

    def _hear_backward(self, ends: list[Tensor]) -> None:
        self._has_own_backward = True
        self.snapshot.keep(_leaves_behind(ends))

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
            register_optimizer_step_pre_hook(self.snapshot.keep_optimizer),
            _BeforeBackward(self._hear_backward),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield
        models.disable()  # ends a forward that lost its hooks as it began
        for model in self.models:
            self.snapshot.keep_model(model)  # for the tensors that were lazy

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
            inputs, keywords = self.arguments()
            result = self.source(*inputs, **keywords)
        numbers = [leaf for leaf in compat.leaves_of(result) if isinstance(leaf, float)]  # as from `loss.item()`
        outputs = [*_tensors_held(result), *(torch.tensor(number, device="cpu") for number in numbers)]
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        ends = [end for end in ([loss] if isinstance(loss, Tensor) else outputs) if end.requires_grad]
        if ends and not self._has_own_backward:
            if finds_leaves:
                self.snapshot.keep(_leaves_behind(ends))
            with torch.autocast(ends[0].device.type, enabled=False):
                torch.autograd.backward(ends, [self._seed(*pair) for pair in enumerate(ends)])
            self._has_own_backward = False  # that one was ours
        leaves = [tensor for tensor in self.snapshot.values if tensor.is_leaf and tensor.grad is not None]
        gradients: list[Any] = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return [output.detach() for output in outputs], gradients
