"""Putting stand-ins in place of torch's functions, for just as long as some thread wants them."""

import operator
import sys
import threading
from typing import Any

import torch

Names = dict[str, Any]

_SWAPPED_IN_TORCH = ("torch.nn.functional", "torch.utils.checkpoint")


def _replace(names: Names, old: Names, new: Names) -> None:
    """A name that was rebound meanwhile stays as it is."""
    if all(map(operator.is_, map(names.get, old), old.values())):
        names.update(new)
    else:
        names.update({key: new[key] for key in old if names.get(key) is old[key]})


class Swaps:
    """Every global name that holds one of torch's functions, `from ... import` copies included."""

    def __init__(self, stand_ins: dict[Any, Any]) -> None:
        self._stand_ins = {id(theirs): ours for theirs, ours in stand_ins.items()}
        self._seen: set[str] = set()
        self._places: dict[str, tuple[Names, Names, Names]] = {}  # per module: its globals, theirs, ours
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
                if theirs := {key: value for key, value in list(names.items()) if id(value) in self._stand_ins}:
                    ours = {key: self._stand_ins[id(value)] for key, value in theirs.items()}
                    self._places[name] = names, theirs, ours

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
                for names, theirs, ours in self._places.values():
                    _replace(names, theirs, ours)
            self._threads += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                for names, theirs, ours in self._places.values():
                    _replace(names, ours, theirs)
                self._settle_dynamo()
