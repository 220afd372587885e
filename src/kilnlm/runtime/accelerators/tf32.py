"""TF32, in which a GPU rounds the float32 operands of a matmul to 10 bits. `train` turns it on for the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Full float32. The caller's settings come back, whichever of torch's two interfaces made them."""
    backends: Any = torch.backends
    operators = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    precisions = [operator.fp32_precision for operator in operators]
    try:
        matmul_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the older interface cannot be read once the newer one has been used
        matmul_precision = "highest"
    torch.set_float32_matmul_precision("highest")
    for operator in operators:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision
