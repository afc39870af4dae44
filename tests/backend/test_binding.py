"""The compiled modules' dealings with Python and torch."""

import sys

import pytest
import torch

from torchsparse3d.backend import _native
from torchsparse3d.backend._schema import schema_of


def test_calls_take_a_reference_to_the_none_that_they_return():
    """Before Python 3.12, None is freed when its count runs out."""
    before = sys.getrefcount(None)
    for _ in range(1000):
        _native.cpu.drop_scratch()
    assert abs(sys.getrefcount(None) - before) < 100


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch's own reader knows too few types")
def test_schemas_equal_torchs_own():
    from torchsparse3d.backend import conv, index, points, roi

    found = [
        function.__wrapped__
        for module in (conv, index, points, roi)
        for name, function in vars(module).items()
        if hasattr(function, "__wrapped__") and hasattr(torch.ops.torchsparse3d, name)
    ]
    assert len(found) > 5
    for function in found:
        assert schema_of(function) == torch.library.infer_schema(function, mutates_args=())
