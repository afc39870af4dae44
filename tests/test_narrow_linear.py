import pytest
import torch
from helpers import TOLERANCE, assert_near, short_name

from torchsparse3d.backend.narrow_linear import narrow_linear, narrow_linear_grad


@pytest.mark.parametrize("rows", [0, 1, 131, 70001])
@pytest.mark.parametrize("shape", [(4, 4), (12, 20), (64, 128), (2048, 4), (3, 32, 32), (2, 5, 3)])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.float16,) * 2],
    ids=short_name,
)
def test_equals_a_matrix_product(device, rows, shape, stored, dtype):
    rows = min(rows, 2**22 // shape[-2] + 1 if device == "cuda" else 200)
    weight = torch.randn(shape).to(dtype).double().requires_grad_()
    matrix = weight if len(shape) == 2 else torch.block_diag(*weight)
    x = torch.randn(rows, matrix.shape[1]).to(dtype).double().requires_grad_()
    expected = x @ matrix.t()
    grad = torch.randn(expected.shape).to(dtype)
    expected.backward(grad.double())
    inputs = x.detach().to(device, stored), weight.detach().to(device, torch.float32)
    out = narrow_linear(*inputs, dtype)
    assert out.dtype == dtype
    assert_near(out, expected, TOLERANCE[dtype])
    x_grad, weight_grad = narrow_linear_grad(grad.to(device), *inputs, True)
    assert_near(x_grad, x.grad, TOLERANCE[dtype])
    assert_near(weight_grad, weight.grad, TOLERANCE[dtype])
