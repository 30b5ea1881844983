"""Under torch.compile, resizing reads and writes 16-bit data as it is, where autocast would store an fp32 copy."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tritonops.ops.resize.filter_ops import Filtering, filtered_resize
from tritonops.ops.resize.resize_checks import TYPE_NAMES
from tritonops.runtime.buffers import HALVES

_aten, _CONVERT = torch.ops.aten, torch.ops.prims.convert_element_type.default
_RESIZED_TYPE, _TRANSPOSED = (1 + Filtering._fields.index(name) for name in ("resized_type", "transposed"))


def _insert(before: Node, target: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["val"] = target(*map_arg(args, lambda argument: argument.meta["val"]))
    return node


def _read_narrow(resize: Node) -> None:
    """Also through slices, as of a `cat`'s gradient."""
    views: list[Any] = []
    source: Any = resize.args[0]
    while source.target in (_aten.slice.Tensor, _aten.permute.default):
        views, source = [source, *views], source.args[0]
    if source.target != _CONVERT or source.args[1] != torch.float32:
        return
    if (narrow := source.args[0]).meta["val"].dtype in HALVES:
        for view in views:
            narrow = _insert(resize, view.target, narrow, *view.args[1:])
        resize.update_arg(0, narrow)
        resize.meta.pop("eager_input_vals", None)


def _dtypes_read(node: Node) -> set[Any]:
    """What its readers convert it to, also behind a `cat`. None stands for one that takes it as it is."""
    dtypes: set[Any] = set()
    for user in node.users:
        is_cat = user.target == _aten.cat.default
        dtypes |= _dtypes_read(user) if is_cat else {user.args[1] if user.target == _CONVERT else None}
    return dtypes


def _write_narrow(resize: Node) -> None:
    """Rounding twice to one type is rounding once, so the readers get the same bits."""
    if resize.args[_TRANSPOSED] or resize.meta["val"].dtype != torch.float32:
        return
    dtypes = _dtypes_read(resize)
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALVES:
        args = *resize.args[:_RESIZED_TYPE], TYPE_NAMES[dtype], *resize.args[_RESIZED_TYPE + 1 :]
        resize.replace_all_uses_with(_insert(resize, _CONVERT, _insert(resize, resize.target, *args), torch.float32))
        resize.graph.erase_node(resize)


def skip_casts(graph: Graph) -> None:
    for resize in graph.find_nodes(op="call_function", target=filtered_resize.overload):
        _read_narrow(resize)
        _write_narrow(resize)
