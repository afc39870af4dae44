"""Forward passes that do what a recorder might get wrong."""

import concurrent.futures
import copy
import pickle
import weakref

import pytest
import torch
from engine_checks import (
    randomised,
)
from interface_styles import NATIVE, WIDTH
from torch import nn
from torch.nn import functional as dense
from torch.utils.checkpoint import checkpoint

import torchsparse3d as ts3
import torchsparse3d.nn as spnn


class Scripted(nn.Module):
    """A few layers, and a forward pass that a test writes."""

    def __init__(self, script):
        super().__init__()
        self.script = script
        self.a, self.b, self.down = NATIVE.conv(bias=True), NATIVE.conv(), NATIVE.conv(2, 2)
        self.norm, self.block = nn.BatchNorm1d(WIDTH), spnn.ResidualBlock(WIDTH, WIDTH)

    def forward(self, x):
        return self.script(self, x)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def branches_on_a_value(m, x):
    y = m.a(x)
    return m.b(y) if y.feats.mean() > 0 else m.block(y)


def branches_on_a_row_count(m, x):
    y = m.down(x)
    return m.b(y) if len(y.feats) % 2 and y.feats.shape[0] > 3 else m.block(y)


def draws_random_numbers(m, x):
    y = m.a(x)
    y = y.replace_feats(dense.dropout(y.feats, 0.5, m.training))
    return m.b(y).feats + torch.randn(150, WIDTH, dtype=x.dtype, device=x.device)


def edits_its_input_afterwards(m, x):
    x = x.replace_feats(x.feats.detach().clone())
    view = x.feats[:10]
    with torch.no_grad():
        y = m.a(x)
    view.zero_()
    return y, m.b(x)


def edits_a_weight_between_calls(m, x):
    with torch.no_grad():
        y = m.a(x)
        m.a.weight.mul_(-1)
    return y, m.a(x)


def edits_a_result(m, x):
    y = m.a(x)
    y.feats[::2] = 0
    z = m.b(y)
    z.feats.mul_(3)
    return m.block(z)


def adds_in_place_under_another_name(m, x):
    y = m.a(x).feats
    same, before = y, torch.relu(-y)
    y += m.b(x).feats
    dense.relu(y, inplace=True)
    return same, before


def changes_a_pending_tensor_in_place(m, x):
    y = m.a(x)
    same = y.feats
    same += m.b(x).feats
    same.relu_()
    return y


def adds_to_a_real_tensor(m, x):
    total = torch.zeros_like(x.feats)
    total += m.a(x).feats
    return total + m.b(x).feats, torch.add(m.a(x).feats, total, alpha=2), m.b(x).feats + total[0]


def reads_running_statistics(m, x):
    return m.norm(m.a(x).feats) + m.norm.running_mean.clone(), m.norm.num_batches_tracked.clone()


def uses_a_norm_twice(m, x):
    first, second = m.norm(m.a(x).feats), m.norm(m.b(x).feats)
    return first + second


def changes_attributes_on_the_way(m, x):
    y = m.norm(m.block(x).feats)
    m.norm.eps, m.block.body[1].eps = m.norm.eps * 2, m.block.body[1].eps * 2
    return m.norm(m.block(x.replace_feats(y)).feats)


def calls_its_own_autograd_function(m, x):
    return m.b(x.replace_feats(Doubled.apply(m.a(x).feats)))


def turns_gradients_off_and_on(m, x):
    y = m.a(x)
    with torch.no_grad():
        fixed = m.b(y)
    with torch.enable_grad():
        return m.block(y + fixed), fixed


def detaches(m, x):
    y = m.a(x)
    return m.b(y.detach()), m.block(y)


def checkpoints(m, x):
    y = m.a(x)
    y = checkpoint(lambda y: m.norm(m.block(m.b(y)).feats), y, use_reentrant=False)
    return m.b(x.replace_feats(y))


def checkpoints_while_layers_wait(m, x):
    y = m.norm(m.a(x).feats)
    other = checkpoint(lambda f: f.sin().sin(), x.feats, use_reentrant=False)
    z = m.a(x)  # no argument, so that `checkpoint` does not look at it, as with a stand-in's tensor
    single = checkpoint(lambda: m.b(z).feats.sin(), use_reentrant=False)
    w = m.b(x)
    return y, other, single, checkpoint(lambda: m.block(w).feats.sin(), use_reentrant=False)


def compresses_some_saved_tensors(m, x):
    y = m.a(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.double):
        return m.b(y)


def normalizes_in_inference_mode(m, x):
    y = m.a(x).feats
    with torch.inference_mode():
        z = m.norm(y)
    return y, z.clone()


def differentiates_inside(m, x):
    with torch.enable_grad():
        y = m.a(x)
        loss = m.block(y).feats.square().sum()
        return torch.autograd.grad(loss, y.feats)[0]


def catches_an_exception(m, x):
    y = m.block(x)
    with pytest.raises(RuntimeError, match=r"size|shape"):
        y.feats + m.down(y).feats
    with pytest.raises(ValueError, match="8 channels"):
        m.b(ts3.cat([y, m.a(y)]))
    return y


def uses_other_ops(m, x):
    y = m.down(m.a(x))
    pooled = ts3.nn.functional.global_avg_pool(y)
    stacked = torch.cat([y.feats, m.b(y).feats]), torch.stack([m.b(y).feats] * 2)
    return pooled, m.b(y).dense(), *stacked, m.down(x).coords.double(), sum([m.a(x), m.b(x)])


def joins_many(m, x):
    parts = [m.a(x).feats, x.feats, m.b(x).feats]
    return torch.cat(parts, dim=-1), torch.cat(2 * parts, 1), torch.cat([parts[0], parts[0]], 1)


def copies_and_prints(m, x):
    with torch.no_grad():
        assert repr(m.a(x).feats).startswith("tensor(") and torch.is_tensor(m.a(x).feats)
        return copy.deepcopy(m.a(x).feats), pickle.loads(pickle.dumps(m.down(x)))


def hands_a_result_to_a_thread(m, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, m.block(x).feats).result(), pool.submit(
            m.b, m.down(x)
        ).result()


def drops_a_result_that_it_holds_weakly(m, x):
    y = m.a(x)
    dropped = weakref.ref(m.b(y).feats)
    z = m.a(y).feats
    assert dropped() is not z
    return z, m.block(y)


SCRIPTS = [
    *(branches_on_a_value, branches_on_a_row_count, draws_random_numbers, detaches, joins_many),
    *(edits_its_input_afterwards, edits_a_weight_between_calls, edits_a_result, checkpoints),
    *(adds_in_place_under_another_name, changes_a_pending_tensor_in_place, adds_to_a_real_tensor),
    *(reads_running_statistics, uses_a_norm_twice, changes_attributes_on_the_way, uses_other_ops),
    *(calls_its_own_autograd_function, turns_gradients_off_and_on, differentiates_inside),
    *(catches_an_exception, copies_and_prints, hands_a_result_to_a_thread),
    *(checkpoints_while_layers_wait, compresses_some_saved_tensors, normalizes_in_inference_mode),
    drops_a_result_that_it_holds_weakly,
]


def scripted(script, device="cpu"):
    return randomised(Scripted(script)).to(device, torch.float64)
