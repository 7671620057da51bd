"""A convolution that multiplies first and shifts afterwards.

With MIOpen off, torch unfolds the input to nine times its size, for a product with one row for each filter. Here each
tap of each filter is a row, the input stays as it is, and only the results are shifted. That suits few filters best.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune.backends.torch.conv import Conv, conv_route
from amdtune.backends.torch.routes import WORKSPACE_BYTES, blocks

_ROW_STEP = 8  # elements. The BLAS library's fast kernels want rows of a multiple of it


def _may_gain(conv: Conv) -> bool | str:
    if (torch.backends.cudnn if conv.x.is_cuda else torch.backends.mkldnn).enabled:
        return "stock's library is on, and unfolds no input"
    if conv.groups > 1 or max(conv.stride) > 1 or conv.kernel.numel() == 1:
        return "it has groups, a stride or just one tap"
    return len(conv.weight) <= conv.x.shape[1] or "it has more filters than channels"


@conv_route("conv2d", supports=_may_gain)
def shifted_products(conv: Conv) -> Tensor:
    (top, left), (height, width), count = conv.padding, conv.out_size, len(conv.weight)
    is_channels_last = conv.x.stride(1) == 1
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    x = F.pad(conv.x, (left, left + -(conv.x.shape[3] + 2 * left) % _ROW_STEP, top, top))
    out = torch.empty((len(x), count, height, width), dtype=x.dtype, device=x.device, memory_format=layout)
    filters, border = conv.weight.permute(2, 3, 0, 1).flatten(0, 2), x.shape[2] - height
    rows_at_once = WORKSPACE_BYTES // (len(filters) * x.shape[3] * x.element_size())
    for images, rows in blocks([len(x), height], rows_at_once - border):
        band = x[images, :, rows.start : rows.stop + border].flatten(2)
        products = (band.mT @ filters.T).mT if is_channels_last else filters.expand(len(band), -1, -1) @ band
        target = out[images, :, rows]
        image, channel, column = products.stride()
        row, tap = column * x.shape[3], channel * count
        tap_strides = tap * conv.kernel[1] + row * conv.dilation[0], tap + column * conv.dilation[1]
        shifted = products.as_strided((*target.shape, *conv.kernel), (image, channel, row, column, *tap_strides))
        torch.sum(shifted, (4, 5), out=target)
        del products, shifted
    return out if conv.bias is None else out.add_(conv.bias[:, None, None])
