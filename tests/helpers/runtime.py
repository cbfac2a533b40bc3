"""The C runtime's calls on arrays, for tests."""

import ctypes

import numpy as np

from emulators.export import native


def call(folder, name, *arguments):
    """The status of `emulator_NAME`, or of its form for floats. The first array gives the rows and the precision."""
    first = next(argument for argument in arguments if isinstance(argument, np.ndarray))
    assert all(own.flags.c_contiguous for own in arguments if isinstance(own, np.ndarray))
    with native.loaded(folder) as (runtime, model):
        function = getattr(runtime, f"emulator_{name}{'_float' if first.dtype == np.float32 else ''}")
        return function(model, ctypes.c_size_t(len(first)), *(getattr(own, "ctypes", own) for own in arguments))


def jvp(folder, x, dx, columns):
    """The mean, and J dx."""
    mean, dmean = np.full((2, len(x), columns), 7, x.dtype)
    assert call(folder, "jvp", x.shape[1], x, dx, columns, dmean, mean, None) >= 0
    return mean, dmean


def vjp(folder, x, dmean):
    """The mean, and J' dmean."""
    mean, dx = np.full_like(dmean, 7), np.full_like(x, 7)
    assert call(folder, "vjp", x.shape[1], x, dx, dmean.shape[1], dmean, mean, None) >= 0
    return mean, dx
