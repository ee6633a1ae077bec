"""What the ops' kernel launches share."""

from .operands import Norm


def pack_norm(norm: Norm) -> tuple[float, ...]:
    _, weight, bias, mean, var, counter, momentum, eps, moments, _, _, _ = norm
    return (
        0 if weight is None else weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if mean is None else mean.data_ptr(),
        0 if var is None else var.data_ptr(),
        0 if counter is None else counter.data_ptr(),
        *((0, 0, 0) if moments is None else (moments.data_ptr(), len(moments), moments.stride(0))),
        momentum or 0.0,
        eps,
    )
