"""What a step can change, as it was when first seen: tensors, gradients, buffers, optimizers and random state."""

import contextlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tritonops.runtime import compat


def _is_same(tensor: Tensor, value: Tensor) -> bool:
    return torch.equal(tensor, value) or torch.allclose(tensor, value, rtol=0, atol=0, equal_nan=True)


def _copy_of_containers(value: Any) -> Any:
    return compat.map_tensors(lambda same: same, value)


class Snapshot(contextlib.ExitStack):
    """On exit all is as it was. Until then, the tensors' earlier gradients are set aside."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Tensor, Tensor | None] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._optimizers: dict[Optimizer, Any] = {}
        self._random = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpu_random = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self.callback(self.rewind)

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self.values and not is_lazy(tensor):
                is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
                self.values[tensor] = tensor.detach().to("cpu", copy=True) if is_dense else None
                if tensor.requires_grad and tensor.is_leaf:
                    self.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None

    def keep_model(self, model: nn.Module) -> None:
        for module in model.modules():
            self._buffers += [(module, *item) for item in module.named_buffers(recurse=False) if not is_lazy(item[1])]
        self.keep([*model.parameters(), *model.buffers()])

    def keep_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._optimizers:
            state = list(optimizer.state.values()), optimizer.param_groups
            self._optimizers[optimizer] = list(optimizer.state), _copy_of_containers(state)
            self.keep(compat.tensors_in(state))

    @torch.no_grad()
    def rewind(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        torch.cuda.set_rng_state_all(self._gpu_random)
        for module, name, buffer in reversed(self._buffers):  # the earliest wins
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for optimizer, (parameters, kept) in self._optimizers.items():
            states, groups = _copy_of_containers(kept)
            optimizer.state.clear()
            optimizer.state.update(zip(parameters, states, strict=True))
            for group, earlier in zip(optimizer.param_groups, groups, strict=False):
                group.update(earlier)
        for tensor, value in self.values.items():
            if value is not None and tensor.shape != value.shape:
                tensor.data = value.to(tensor.device, copy=True)
            elif value is not None and not _is_same(tensor.cpu(), value):
                tensor.data.copy_(value)
