"""Putting stand-ins in place of torch's functions, for just as long as some thread wants them."""

import sys
import threading
from typing import Any

import torch

_SWAPPED_IN_TORCH = ("torch.nn.functional", "torch.utils.checkpoint")


class Swaps:
    """Every global name that holds one of torch's functions, `from ... import` copies included."""

    def __init__(self, stand_ins: dict[Any, Any]) -> None:
        self._stand_ins = {id(theirs): ours for theirs, ours in stand_ins.items()}
        self._seen: set[str] = set()
        self._places: dict[tuple[str, str], tuple[Any, ...]] = {}  # the module's globals, the name, theirs, ours
        self._modules_seen = self._threads = 0
        self._dynamo_settled = False
        self._lock = threading.RLock()

    def forget(self) -> None:
        with self._lock:
            self._seen, self._modules_seen = set(), 0

    def _scan(self) -> None:
        torch.overrides.get_overridable_functions()  # it caches what it finds, so it must look before a swap
        self._modules_seen = len(sys.modules)
        for name, module in list(sys.modules.items()):
            is_library = name.partition(".")[0] in ("torch", "tritonops") and name not in _SWAPPED_IN_TORCH
            if name not in self._seen and not is_library and isinstance(module, type(sys)):
                self._seen.add(name)
                names = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
                for key, value in list(names.items()):
                    if id(value) in self._stand_ins:
                        self._places[name, key] = names, key, value, self._stand_ins[id(value)]

    def _settle_dynamo(self) -> None:
        """Dynamo looks torch's functions up by name once, and must not keep our stand-ins."""
        if not self._dynamo_settled and (rules := sys.modules.get("torch._dynamo.trace_rules")):
            rules.get_torch_obj_rule_map.cache_clear()
            rules.get_torch_obj_rule_map()
            self._dynamo_settled = True

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._settle_dynamo()
                if len(sys.modules) != self._modules_seen:
                    self._scan()
                for names, key, theirs, ours in self._places.values():
                    if names.get(key) is theirs:  # a name that was rebound meanwhile stays as it is
                        names[key] = ours
            self._threads += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                for names, key, theirs, ours in self._places.values():
                    if names.get(key) is ours:
                        names[key] = theirs
                self._settle_dynamo()
