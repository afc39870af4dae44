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
