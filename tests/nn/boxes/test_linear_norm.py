import pytest
import torch
from helpers import TOLERANCE, assert_near, short_name

from torchsparse3d.backend.batch_norm import Statistics
from torchsparse3d.backend.linear_norm import Layer, linear_norm, linear_norm_grad

pytestmark = pytest.mark.gpu

# The rows and the weight's shape, for each layer.
LAYERS = [
    [(131, (4, 4))],
    [(70001, (3, 32, 32))],
    [(900, (8, 12, 12))],
    [(5000, (64, 64)), (37, (64, 20))],
    [(40000, (32, 128)), (300, (32, 4)), (60001, (32, 64))],
    [(3000, (128, 32))],
]


def random_layer(rows, shape, dtype):
    weight = torch.randn(shape, device="cuda").to(dtype).double() / 4
    matrix = weight if len(shape) == 2 else torch.block_diag(*weight)
    x = (torch.randn(rows, matrix.shape[1], device="cuda") + 1).to(dtype).double()
    norm = torch.nn.BatchNorm1d(len(matrix), eps=1e-3 * len(matrix), momentum=0.3).to(x)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        torch.nn.init.uniform_(tensor, 0.5, 2)
    return x.requires_grad_(), weight.requires_grad_(), norm


def product(x, weight, dtype):
    """Stored in `dtype`, as a separate linear layer's output is. The norm's gradients read it."""
    exact = x @ torch.block_diag(*weight.view(-1, *weight.shape[-2:])).t()
    return exact + (exact.to(dtype) - exact).detach()


def as_layer(weight, norm):
    tensors = (weight, norm.weight, norm.bias, norm.running_mean, norm.running_var)
    *parameters, mean, variance = (tensor.detach().float() for tensor in tensors)
    batches = norm.num_batches_tracked.clone()
    return Layer(*parameters, Statistics(mean, variance, batches, 0.3, norm.eps, norm.training))


@pytest.mark.parametrize("sizes", LAYERS, ids=str)
@pytest.mark.parametrize(("training", "relu"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.float16,) * 2],
    ids=short_name,
)
def test_equals_torch(sizes, training, relu, stored, dtype):
    twins = [random_layer(rows, shape, dtype) for rows, shape in sizes]
    xs = [x.detach().to(stored) for x, _, _ in twins]
    layers = [as_layer(weight, norm.train(training)) for _, weight, norm in twins]
    out, *kept = linear_norm(xs, layers, relu, dtype)
    expected = torch.cat([norm(product(x, weight, dtype)) for x, weight, norm in twins])
    grad = torch.randn_like(out)
    if relu:
        grad *= expected.abs() > 0.2  # near 0, rounding decides what is cut
        expected = expected.relu()
    assert out.dtype == dtype
    assert_near(out, expected, TOLERANCE[dtype])
    for layer, (_, _, norm) in zip(layers, twins):
        for actual, exact in zip(layer.statistics, norm.buffers()):
            assert_near(actual, exact, TOLERANCE[dtype], "running statistics")

    expected.backward(grad.double())
    parameters, flags = [tensor for layer in layers for tensor in layer[:3]], [training] * len(xs)
    x_grads, grads = linear_norm_grad(grad, xs, parameters, flags, relu, *kept, [True] * 3)
    leaves = [x for x, _, _ in twins] + [t for _, w, norm in twins for t in (w, *norm.parameters())]
    for actual, leaf in zip(x_grads + grads, leaves, strict=True):
        assert_near(actual, leaf.grad, 2 * TOLERANCE[dtype], "gradients")


def test_a_large_mean_does_not_cancel_the_variance():
    x = torch.randn(200_000, 4, device="cuda") + 3000
    norm = torch.nn.BatchNorm1d(4).to("cuda", torch.float64)
    out, *_ = linear_norm([x], [as_layer(torch.eye(4).cuda(), norm)], False, torch.float32)
    assert_near(out, norm(x.double()), 1e-4)
