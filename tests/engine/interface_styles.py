"""The native interface and the stand-ins, behind one set of calls."""

import torch
from helpers import random_coords

import torchsparse3d as ts3
from torchsparse3d.compat import spconv, torchsparse, torchsparse14

WIDTH = 4


class Style:
    """How one interface makes tensors and convolutions, and replaces features."""

    def __init__(self, name):
        self.name = name

    def tensor(self, device, rows=150):
        feats = torch.randn(rows, WIDTH, dtype=torch.float64).to(device).requires_grad_()
        coords = random_coords(rows).to(device)
        if self.name == "native":
            return ts3.SparseTensor(feats, coords, batch_size=2)
        if self.name == "spconv":
            return spconv.SparseConvTensor(feats, coords, (8, 8, 8), 2)
        if self.name == "torchsparse":
            return torchsparse.SparseTensor(feats, coords)
        return torchsparse14.SparseTensor(feats, coords.roll(-1, 1))

    def conv(self, kernel=3, stride=1, bias=False, up=False, key=None):
        if self.name == "spconv" and up:
            return spconv.SparseInverseConv3d(WIDTH, WIDTH, kernel, key, bias=bias)
        if self.name == "spconv" and stride > 1:
            return spconv.SparseConv3d(WIDTH, WIDTH, kernel, stride, bias=bias, indice_key=key)
        if self.name == "spconv":
            return spconv.SubMConv3d(WIDTH, WIDTH, kernel, bias=bias)
        library = {"native": ts3, "torchsparse": torchsparse}.get(self.name, torchsparse14)
        return library.nn.Conv3d(WIDTH, WIDTH, kernel, stride, bias=bias, transposed=up)

    def feats(self, x):
        return x.features if self.name == "spconv" else x.feats

    def put(self, x, feats):
        if self.name == "native":
            return x.replace_feats(feats)
        return x.replace_feature(feats) if self.name == "spconv" else x._with(feats)


STYLES = [Style(name) for name in ("native", "spconv", "torchsparse", "torchsparse14")]
NATIVE = STYLES[0]
