"""Networks written against spconv's interface. Each takes the module that provides it."""

import math
import random

import torch
from torch import nn


def random_input(rows, channels, shape, samples=2):
    cells = torch.randperm(samples * math.prod(shape))[:rows]
    indices = torch.stack(torch.unravel_index(cells, (samples, *shape)), 1).int()
    return torch.randn(len(indices), channels), indices, list(shape), samples


def in_voxel_order(x):
    """Indices and features, sorted: spconv leaves the row order of a regular layer open."""
    key = x.indices[:, 0].long()
    for axis, size in enumerate(x.spatial_shape, 1):
        key = key * size + x.indices[:, axis]
    order = key.argsort()
    return x.indices[order], x.features[order]


def random_network(sp, seed, ndim, widths, average=False):
    """Every kind of layer, in a random order and with random windows. It takes `widths[0]`."""
    rng = random.Random(seed)
    channels = widths[0]

    def layer(kind):
        return getattr(sp, f"{kind}{ndim}d")

    def sizes(*choices):
        return [rng.choice(choices) for _ in range(ndim)]

    def conv(kind, *args, **kwargs):
        nonlocal channels
        inputs, channels = channels, rng.choice(widths)
        return layer(kind)(inputs, channels, *args, bias=rng.random() < 0.5, **kwargs)

    def tail():
        choices = [[], [nn.ReLU()], [nn.BatchNorm1d(channels)], [nn.Tanh()]]
        return rng.choice([*choices, [nn.BatchNorm1d(channels), nn.ReLU()]])

    def window():
        kernel = sizes(1, 2, 3)
        kernel[rng.randrange(ndim)] = rng.choice((2, 3))
        dilation = sizes(1, 1, 2)
        # A stride that skips voxels can leave none, on which spconv fails.
        stride = [
            rng.choice((1, 2, 2)) if k > 1 and d == 1 else 1 for k, d in zip(kernel, dilation)
        ]
        return kernel, stride, [rng.randrange(k) for k in kernel], dilation

    def subm():
        return [conv("SubMConv", sizes(1, 3, 3), dilation=sizes(1, 2)), *tail()]

    def pointwise():
        return [conv(rng.choice(["SubMConv", "SparseConv"]), 1), *tail()]

    def there_and_back(kind):
        (kernel, *rest), key = window(), kind
        if "Pool" in kind:
            first = layer(kind)(kernel, *rest, indice_key=key)
        else:
            first = conv(kind, kernel, *rest, indice_key=key)
        inner = sp.SparseSequential(*subm())
        return [first, inner, conv("SparseInverseConv", kernel, indice_key=key), *tail()]

    parts = [
        subm,
        pointwise,
        lambda: there_and_back("SparseConv"),
        lambda: there_and_back("SparseMaxPool"),
        lambda: there_and_back("SparseConvTranspose"),
        lambda: [conv("SparseConv", *window()), *tail()],
        lambda: [conv("SparseConvTranspose", *window()), *tail()],
        *[lambda: there_and_back("SparseAvgPool")] * average,
    ]
    rng.shuffle(parts)
    return sp.SparseSequential(*[module for part in parts for module in part()])


def unet(sp, widths):
    """Residual blocks with the tables and the `replace_feature` of segmentation code."""

    class Residual(sp.SparseModule):
        def __init__(self, inputs, outputs, key):
            super().__init__()
            self.skip = sp.Identity() if inputs == outputs else sp.SubMConv3d(inputs, outputs, 1)
            self.conv1 = sp.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key)
            self.bn1 = nn.BatchNorm1d(outputs)
            self.rest = sp.SparseSequential(
                conv=sp.SubMConv3d(outputs, outputs, 3, bias=False, indice_key=key),
                norm=nn.BatchNorm1d(outputs),
            )

        def forward(self, x):
            same = sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)
            out = self.conv1(x)
            out = self.rest(out.replace_feature(self.bn1(out.features).relu()))
            return out.replace_feature((out.features + self.skip(same).features).relu())

    def level(depth):
        width, key = widths[depth], f"subm{depth}"
        layers = sp.SparseSequential(Residual(width, width, key))
        if depth + 1 < len(widths):
            inner, link = widths[depth + 1], f"down{depth}"
            kernel, padding = (2, 0) if depth % 2 else (3, 1)
            branch = sp.SparseSequential(
                sp.SparseConv3d(width, inner, kernel, 2, padding, bias=False, indice_key=link),
                nn.BatchNorm1d(inner),
                nn.ReLU(),
                level(depth + 1),
                sp.SparseInverseConv3d(inner, width, kernel, link, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(),
            )
            layers.add(sp.ConcatTable().add(sp.Identity()).add(branch))
            layers.add(sp.JoinTable())
            layers.add(Residual(2 * width, width, key))
        return layers

    return level(0)
