"""Tuning tables: per GPU, the config that a sweep chose for each kernel and class of shapes."""

import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton

from tritonops.runtime.folders import user_folder

FORMAT = 1
SHIPPED = Path(__file__).with_name("shipped_table.json")

Key = tuple[str, str]  # (kernel, shape class)
Entry = dict[str, int]
Table = dict[str, dict[str, dict[str, Entry]]]  # GPU -> kernel -> shape class -> config


class DamagedTableError(ValueError):
    pass


def user_table() -> Path:
    return Path(os.environ.get("TRITONOPS_TABLE") or user_folder() / "tuning.json").expanduser()


def entry_of(config: triton.Config) -> Entry:
    return {**config.kwargs, "num_warps": config.num_warps}


def _nests(value: object, depth: int) -> bool:
    if depth == 0:
        return type(value) is int
    return isinstance(value, dict) and all(_nests(inner, depth - 1) for inner in value.values())


def _document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {"format": FORMAT, "gpus": {}}
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedTableError(f"the tuning table {path} cannot be read: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DamagedTableError(f'the tuning table {path} does not have "format": {FORMAT}, which this release reads')
    if not _nests(document.get("gpus"), 4):
        raise DamagedTableError(f'in the tuning table {path}, "gpus" is not GPU -> kernel -> shape class -> config')
    return document


def read(path: Path) -> Table:
    return _document(path)["gpus"]


def entries(table: Table, gpu: str) -> dict[Key, Entry]:
    return {(kernel, name): entry for kernel, classes in table.get(gpu, {}).items() for name, entry in classes.items()}


@functools.cache
def tuned_for(gpu: str) -> Mapping[Key, Entry]:
    """The user's entries over the shipped ones. TRITONOPS_TUNING=off leaves the rule of thumb alone."""
    tuned: dict[Key, Entry] = {}
    for path in () if os.environ.get("TRITONOPS_TUNING") == "off" else (SHIPPED, user_table()):
        try:
            tuned |= entries(read(path), gpu)
        except DamagedTableError as error:
            warnings.warn(f"{error}; it is ignored and left as it is", RuntimeWarning, stacklevel=2)
    return tuned


def record(path: Path, gpu: str, key: Key, entry: Entry) -> None:
    """Adds one entry. The rest of the file and its mode stay, and a reader never sees half a file."""
    from filelock import FileLock

    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        document = _document(path)
        document["gpus"].setdefault(gpu, {}).setdefault(key[0], {})[key[1]] = entry
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps(document, indent=1, sort_keys=True) + "\n")
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
