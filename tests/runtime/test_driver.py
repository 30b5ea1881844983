"""What reaches CUDA's driver, read back from memory as the driver would read it."""

import ctypes
import struct
from ctypes import c_float, c_int32, c_uint64, c_void_p

import pytest

from tritonops.runtime import driver


class Driver:
    """Records every call but those that ask for the context, which is `current`'s."""

    def __init__(self):
        self.current, self.calls, self.launches = 0, [], []
        self.cuLaunchKernelEx = ctypes.CFUNCTYPE(c_int32, *[c_void_p] * 4)(self._launch)

    def _launch(self, config, _function, parameters, _extra):
        *shape, stream, attribute, attributes = struct.unpack("7IQQI", ctypes.string_at(config, 52))
        places = ctypes.cast(parameters, ctypes.POINTER(c_void_p))
        kinds = c_uint64, c_uint64, c_int32, c_float, c_uint64
        values = [kind.from_address(places[i]).value for i, kind in enumerate(kinds)]
        early = attributes and struct.unpack("i4xi", ctypes.string_at(attribute, 12)) == (6, 1)
        self.launches.append((shape, stream, early, values))
        return 0

    def cuDriverGetVersion(self, version):
        version._obj.value = 13000

    def cuCtxGetCurrent(self, context):
        context._obj.value = None if self.current is None else 4096

    def cuCtxGetDevice(self, device):
        assert self.current is not None
        device._obj.value = self.current

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append((name, *arguments[1:]))


@pytest.fixture
def cuda(monkeypatch):
    stand_in = Driver()
    monkeypatch.setattr(driver, "_driver", lambda: stand_in)
    monkeypatch.setattr(driver, "_load", driver._load.__wrapped__)
    return stand_in


@pytest.mark.parametrize(("current", "switches"), [(None, True), (0, True), (1, False)])
def test_a_launch_gets_its_tensors_context(current, switches, cuda):
    cuda.current = current
    driver.ensure_context(1)
    assert cuda.calls == [("cuDevicePrimaryCtxRetain", 1), ("cuCtxSetCurrent",)] * switches


@pytest.mark.parametrize("capability", [80, 90])
def test_a_launch_passes_its_shape_stream_addresses_and_numbers(capability, cuda):
    binary = driver.Binary("k", b"", capability, 128, 512, (0, 0, 4, 4, 0))
    step = driver.launcher(binary, 0, (7, 3), [2, 0], [c_int32(-5), c_float(0.5)])
    step(2**40, [2**47, 1, 2**46])
    step(0, [16, 1, 32])
    shape, early = [7, 3, 1, 128, 1, 1, 512], capability >= 90
    assert cuda.launches == [(shape, 2**40, early, [2**46, 2**47, -5, 0.5, 0]), (shape, 0, early, [32, 16, -5, 0.5, 0])]


def test_a_binary_with_other_parameters_is_refused():
    binary, number = driver.Binary("k", b"", 90, 32, 0, (0, 0, 4, 0, 0)), c_int32(1)
    assert len(binary.with_scratch(2, [number])) == 3
    for pointers, numbers in ((2, [ctypes.c_int64(1)]), (1, [number]), (2, [])):
        with pytest.raises(RuntimeError, match="takes parameters"):
            binary.with_scratch(pointers, numbers)
