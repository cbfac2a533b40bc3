"""What a predictor must know while an export records its `forward`."""

import torch


def is_traced() -> bool:
    """If so, the steps taken may depend neither on the rows nor on how many there are, and none may use `out=`."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()
