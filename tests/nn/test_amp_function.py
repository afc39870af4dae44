import pytest
import torch

from torchsparse3d.nn.functional._amp import amp_function


@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("in_backward", [False, True])
def test_backward_runs_under_the_autocast_of_forward(device, in_forward, in_backward):
    seen = []

    class Probe:
        @staticmethod
        def forward(ctx, x):
            seen.append((x @ x).dtype)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append((grad @ grad).dtype)
            return grad

    with torch.autocast(device, torch.bfloat16, enabled=in_forward):
        out = amp_function(Probe)(torch.eye(2, device=device, requires_grad=True))
    with torch.autocast(device, torch.bfloat16, enabled=in_backward):
        out.sum().backward()
    assert seen == [torch.bfloat16 if in_forward else torch.float32] * 2


def test_a_tensor_that_outlived_torch_func_keeps_its_graph(device):
    class Double:
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    leaf, escaped = torch.ones(3, device=device, requires_grad=True), []

    def loss(x):
        escaped.append(3 * x)
        return x.sum()

    torch.func.grad(loss)(leaf)
    amp_function(Double)(escaped[0]).sum().backward()
    assert torch.equal(leaf.grad, torch.full_like(leaf, 6))
