"""Builds the bridge on first use, with one C++ compiler call and no CUDA toolkit."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import triton

from tritonops.runtime.compat import constant_to_dynamo
from tritonops.runtime.folders import user_folder, writable

SOURCE = Path(__file__).with_name("bridge.cpp")
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-Wno-deprecated-declarations")


class BridgeBuildError(RuntimeError):
    pass


def _cudnn_folder() -> Path:
    """The cuDNN that pip installed for torch, and never a system copy."""
    spec = importlib.util.find_spec("nvidia")
    for root in (spec and spec.submodule_search_locations) or ():
        if Path(root, "cudnn/include/cudnn.h").exists():
            return Path(root, "cudnn")
    raise BridgeBuildError(
        "The cuDNN bridge needs nvidia/cudnn/include/cudnn.h: install a CUDA build of torch with pip."
    )


def _compiler() -> list[str]:
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    found = f"CXX={named} is not a program" if named else "none is on PATH"
    raise BridgeBuildError(
        f"The cuDNN bridge needs a C++ compiler, and {found}. Install g++ (`apt install g++`) or set CXX."
    )


def _private_folder() -> Path:
    """We load code from here, so nobody else may be able to put any in."""
    folder = writable(user_folder() / "bridge")
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise BridgeBuildError(
            f"Other users can write to {folder}. Remove it, or point TRITONOPS_HOME at a folder of your own."
        )
    return folder


def build() -> Path:
    """The library for this source, torch and cuDNN.

    Each process builds into its own scratch folder and renames the result into place, so there is
    no lock for a killed build to leave behind.
    """
    cudnn = _cudnn_folder()
    recipe = f"{torch.__version__} {platform.machine()} {_FLAGS}".encode()
    digest = hashlib.sha256(SOURCE.read_bytes() + recipe + (cudnn / "include/cudnn_version.h").read_bytes())
    library = _private_folder() / f"bridge-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        # The CUDA headers beside cuDNN's lack crt/; Triton's are whole.
        includes = (cudnn / "include", Path(triton.__file__).parent / "backends/nvidia/include")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            draft = Path(scratch, library.name)
            command = [*_compiler(), *_FLAGS, *(f"-I{folder}" for folder in includes), str(SOURCE), "-o", str(draft)]
            # No rpath: the loader then binds us to the copy that torch has loaded.
            command += [f"-L{cudnn / 'lib'}", "-l:libcudnn.so.9", "-ldl"]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                log = f"{shlex.join(command)}\n{result.stderr}"
                raise BridgeBuildError(f"Building the cuDNN bridge failed:\n{log}")
            draft.replace(library)
    return library


def _raise_on_message(message: bytes | None, *_: object) -> None:
    if message is not None:
        raise RuntimeError(message.decode(errors="replace"))


@functools.cache
def load() -> ctypes.CDLL:
    bridge = ctypes.CDLL(str(build()))
    pointer, integer, real = ctypes.c_void_p, ctypes.c_int, ctypes.c_double
    for function, arguments in (
        (bridge.bridge_describe_lrn, [pointer, integer, pointer, integer, real, real, real]),
        (bridge.bridge_describe_pad, [pointer, integer, integer, pointer, pointer, pointer]),
        (bridge.bridge_lrn, [pointer, integer, *[pointer] * 5]),
        (bridge.bridge_pad, [pointer, integer, *[pointer] * 3]),
    ):
        function.argtypes, function.restype, function.errcheck = arguments, ctypes.c_char_p, _raise_on_message  # type: ignore[assignment]
    bridge.bridge_free.argtypes, bridge.bridge_free.restype = [pointer], None
    bridge.bridge_cudnn_version.restype = ctypes.c_size_t
    return bridge


@functools.cache
def _failure() -> str | None:
    try:
        load()
    except (BridgeBuildError, OSError) as error:
        return str(error)
    return None


@constant_to_dynamo
def bridge_failure() -> str | None:
    """Why the bridge cannot be built or loaded. It is tried once per process."""
    return _failure()
