"""Modules. Each one with a torch.nn name subclasses that module, and changes only its `forward`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from tritonops import functional
from tritonops.functional import Ints


class _Calls(nn.Module):
    """Calls `function` with its inputs, and with the attributes in `keywords` under their names."""

    function: ClassVar[str]
    keywords: ClassVar[tuple[str, ...]]

    def forward(self, input: Tensor) -> Any:
        return self._call(input)

    def _call(self, *inputs: Tensor | None) -> Any:
        return getattr(functional, self.function)(*inputs, **{name: getattr(self, name) for name in self.keywords})


_WINDOW = ("kernel_size", "stride", "padding", "dilation")
_MAX = (*_WINDOW, "ceil_mode", "return_indices")
_AVG = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")
_LP = ("norm_type", "kernel_size", "stride", "ceil_mode")
_UPSAMPLE = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor")


class MaxPool1d(_Calls, nn.MaxPool1d):
    function, keywords = "max_pool1d", _MAX


class MaxPool2d(_Calls, nn.MaxPool2d):
    function, keywords = "max_pool2d", _MAX


class MaxPool3d(_Calls, nn.MaxPool3d):
    function, keywords = "max_pool3d", _MAX


class AvgPool1d(_Calls, nn.AvgPool1d):
    function, keywords = "avg_pool1d", _AVG


class AvgPool2d(_Calls, nn.AvgPool2d):
    function, keywords = "avg_pool2d", (*_AVG, "divisor_override")


class AvgPool3d(_Calls, nn.AvgPool3d):
    function, keywords = "avg_pool3d", (*_AVG, "divisor_override")


class LPPool1d(_Calls, nn.LPPool1d):
    function, keywords = "lp_pool1d", _LP


class LPPool2d(_Calls, nn.LPPool2d):
    function, keywords = "lp_pool2d", _LP


class LPPool3d(_Calls, nn.LPPool3d):
    function, keywords = "lp_pool3d", _LP


class AdaptiveAvgPool1d(_Calls, nn.AdaptiveAvgPool1d):
    function, keywords = "adaptive_avg_pool1d", ("output_size",)


class AdaptiveAvgPool2d(_Calls, nn.AdaptiveAvgPool2d):
    function, keywords = "adaptive_avg_pool2d", ("output_size",)


class AdaptiveAvgPool3d(_Calls, nn.AdaptiveAvgPool3d):
    function, keywords = "adaptive_avg_pool3d", ("output_size",)


class AdaptiveMaxPool1d(_Calls, nn.AdaptiveMaxPool1d):
    function, keywords = "adaptive_max_pool1d", ("output_size", "return_indices")


class AdaptiveMaxPool2d(_Calls, nn.AdaptiveMaxPool2d):
    function, keywords = "adaptive_max_pool2d", ("output_size", "return_indices")


class AdaptiveMaxPool3d(_Calls, nn.AdaptiveMaxPool3d):
    function, keywords = "adaptive_max_pool3d", ("output_size", "return_indices")


class Upsample(_Calls, nn.Upsample):
    function, keywords = "interpolate", _UPSAMPLE


class UpsamplingNearest2d(_Calls, nn.UpsamplingNearest2d):
    function, keywords = "interpolate", _UPSAMPLE


class UpsamplingBilinear2d(_Calls, nn.UpsamplingBilinear2d):
    function, keywords = "interpolate", _UPSAMPLE


class LocalResponseNorm(_Calls, nn.LocalResponseNorm):
    function, keywords = "local_response_norm", ("size", "alpha", "beta", "k", "backend")

    def __init__(
        self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, backend: str | None = None
    ) -> None:
        super().__init__(size, alpha, beta, k)
        self.backend = backend


class _Pads(nn.Module):
    mode: ClassVar[str]
    padding: Any

    def forward(self, input: Tensor) -> Tensor:
        if self.mode == "circular":
            self._check_input_dim(input)  # type: ignore[operator]
        return functional.pad(input, self.padding, self.mode, getattr(self, "value", None))


class ConstantPad1d(_Pads, nn.ConstantPad1d):
    mode = "constant"


class ConstantPad2d(_Pads, nn.ConstantPad2d):
    mode = "constant"


class ConstantPad3d(_Pads, nn.ConstantPad3d):
    mode = "constant"


class ZeroPad1d(_Pads, nn.ZeroPad1d):
    mode = "constant"


class ZeroPad2d(_Pads, nn.ZeroPad2d):
    mode = "constant"


class ZeroPad3d(_Pads, nn.ZeroPad3d):
    mode = "constant"


class ReflectionPad1d(_Pads, nn.ReflectionPad1d):
    mode = "reflect"


class ReflectionPad2d(_Pads, nn.ReflectionPad2d):
    mode = "reflect"


class ReflectionPad3d(_Pads, nn.ReflectionPad3d):
    mode = "reflect"


class ReplicationPad1d(_Pads, nn.ReplicationPad1d):
    mode = "replicate"


class ReplicationPad2d(_Pads, nn.ReplicationPad2d):
    mode = "replicate"


class ReplicationPad3d(_Pads, nn.ReplicationPad3d):
    mode = "replicate"


class CircularPad1d(_Pads, nn.CircularPad1d):
    mode = "circular"


class CircularPad2d(_Pads, nn.CircularPad2d):
    mode = "circular"


class CircularPad3d(_Pads, nn.CircularPad3d):
    mode = "circular"


class _Own(_Calls):
    """A module for one of our own functions."""

    def __init__(self, *values: Any) -> None:
        super().__init__()
        for name, value in zip(self.keywords, values, strict=True):
            setattr(self, name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.keywords)


class Pool(_Own):
    function = "pool"
    keywords = ("kind", *_WINDOW, "convention", "count_include_pad", "p", "signed")

    def __init__(
        self,
        kind: str,
        kernel_size: Ints | None = None,
        stride: Ints | None = None,
        padding: Ints | Sequence[Ints] | str = 0,
        *,
        dilation: Ints = 1,
        convention: str = "valid",
        count_include_pad: bool = True,
        p: float = 2,
        signed: bool = False,
    ) -> None:
        super().__init__(kind, kernel_size, stride, padding, dilation, convention, count_include_pad, p, signed)


class Upscale(_Own):
    function, keywords = "upscale", ("scale",)

    def __init__(self, scale: int = 2) -> None:
        super().__init__(scale)


class Downscale(_Own):
    function, keywords = "downscale", ("scale", "mode")

    def __init__(self, scale: int = 2, mode: str = "sum") -> None:
        super().__init__(scale, mode)


class SpatialTransformer(_Own):
    function, keywords = "spatial_transformer", ("size", "mode", "padding_mode", "align_corners")

    def __init__(
        self, size: Ints | None = None, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
    ) -> None:
        super().__init__(size, mode, padding_mode, align_corners)

    def forward(self, input: Tensor, theta: Tensor) -> Any:  # type: ignore[override]
        return self._call(input, theta)


class RoIAlign(_Own):
    function, keywords = "roi_align", ("output_size", "spatial_scale", "sampling_ratio", "aligned")

    def __init__(self, output_size: Ints, spatial_scale: float, sampling_ratio: int, aligned: bool = False) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, aligned)

    def forward(self, input: Tensor, rois: Any) -> Any:  # type: ignore[override]
        return self._call(input, rois)


class InterpolateCrossEntropyLoss(_Own):
    function, keywords = "interpolate_cross_entropy", ("ignore_index", "reduction", "label_smoothing", "align_corners")
    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        align_corners: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, align_corners)
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Any:  # type: ignore[override]
        return self._call(input, target, self.weight)


class PadTransform(_Own):
    function, keywords = "pad_transform", ("before", "after", "backend")

    def __init__(self, before: Sequence[int], after: Sequence[int], *, backend: str | None = None) -> None:
        super().__init__(before, after, backend)
