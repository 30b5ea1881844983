"""Where we keep what we build and what users tune."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

import triton


def user_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tritonops"
    return Path(os.environ.get("TRITONOPS_HOME") or default).expanduser()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked data loader
        shutil.rmtree(folder, ignore_errors=True)


def writable(folder: Path) -> Path:
    """`folder`, or on a read-only home one that lasts as long as this process."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="tritonops-"))
        atexit.register(_remove, folder, os.getpid())
    return folder


@functools.cache
def make_triton_cache_writable() -> None:
    current = Path(triton.knobs.cache.dir)
    if (usable := writable(current)) != current:
        triton.knobs.cache.dir = str(usable)
