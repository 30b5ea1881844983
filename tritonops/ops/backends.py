"""The choice between the cuDNN bridge and Triton."""

from tritonops.ops.arguments import ArgumentError, one_of


def why_triton(backend: str | None, refusal: str | None, preference: str | None = None) -> str | None:
    """Why a call goes to Triton, or None if it goes to cuDNN. `refusal` is cuDNN's limit, if one
    applies; `preference` is a reason that an explicit backend overrules."""
    one_of("backend", backend, (None, "cudnn", "triton"))
    if backend == "triton":
        return 'backend="triton"'
    if backend is None:
        return refusal or preference
    if refusal is not None:
        raise ArgumentError(f'backend="cudnn" cannot serve this call: {refusal}')
    return None
