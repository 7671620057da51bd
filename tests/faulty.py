"""A library that is wrong, slow or broken: one of torch's CPU kernels is replaced, in fp32 alone."""

import contextlib
import time
import warnings

import torch


def _convolution(*args):
    return torch._convolution(*args, False, False, False, False)


def sound_conv(x, weight, bias=None, stride=(1,), padding=(0,), dilation=(1,), groups=1):
    """It does not pass through the kernel that is replaced."""
    return _convolution(x, weight, bias, stride, padding, dilation, False, (0,) * (x.ndim - 2), groups)


@contextlib.contextmanager
def stock_convolution(fault):
    """Stock returns `fault(right result, input)`. Yields a list that grows with each of its runs."""
    runs = []

    def kernel(*args):
        if args[0].dtype != torch.float32:
            return _convolution(*args)
        runs.append(args[0].shape)
        return fault(_convolution(*args), args[0])

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("convolution", kernel, "CPU")
        yield runs


def unharmed(result, _):
    return result


def sleeping(seconds):
    return lambda result, _: time.sleep(seconds) or result


def raising(error_type, message):
    def fault(*_):
        raise error_type(message)

    return fault
