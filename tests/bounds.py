"""In the interpreter, fails on an access outside a kernel's operands or a false `multiple_of`, as a GPU would."""

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tritonops.runtime.launch import Launch

# Where each takes its pointers and its mask.
_ACCESSES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}


def _check_hint(handle, name, values):
    """The hint speaks of the first of each run of consecutive numbers."""
    if name == "tt.divisibility":
        numbers = handle.data.ravel().astype(np.int64)
        follows = np.diff(numbers, prepend=numbers[0]) == 1
        assert (follows | (numbers % values[0] == 0)).all(), "multiple_of is false"


def check_accesses(monkeypatch):
    interpret, spans = Launch._interpret, []

    def launch(self, stream, tensors):
        starts = [(tensors[buffer.slot].data_ptr(), buffer) for buffer in self.buffers if buffer]
        spans[:] = [(start, start + buffer.extent * buffer.dtype.itemsize) for start, buffer in starts]
        interpret(self, stream, tensors)

    def checked(name, access, pointers, mask):
        def checked_access(builder, *arguments):
            addresses = arguments[pointers].data
            used = addresses[np.broadcast_to(arguments[mask].data.astype(bool), addresses.shape)]
            if used.size:
                first, last = used.min(), used.max()
                assert any(start <= first and last < end for start, end in spans), f"{name} is out of bounds"
            return access(builder, *arguments)

        return checked_access

    monkeypatch.setattr(Launch, "_interpret", launch)
    monkeypatch.setattr(TensorHandle, "set_attr", _check_hint)
    for name, places in _ACCESSES.items():
        monkeypatch.setattr(InterpreterBuilder, name, checked(name, getattr(InterpreterBuilder, name), *places))
