"""Curves against their definitions, and attention against a dense masked softmax."""

import copy
import functools
import weakref

import pytest
import torch
from helpers import (
    FLOATS,
    TOLERANCE,
    assert_all_near,
    assert_matches,
    assert_near,
    output_and_gradients,
    random_coords,
    random_tensor,
    selective_checkpoints,
    short_name,
)
from reference.attention import allowed_pairs, dense_attention, serialized
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.backend.attention import can_attend

ORDERS = ["z", "z-trans", "hilbert", "hilbert-trans"]
SCOPES = [
    {},
    {"window": 4},
    {"window": (9, 40, 3), "shift": (4, -1, 5)},
    {"window": 1},
    {"patch": 1},
    {"patch": 48, "order": "hilbert", "depth": 7},
    {"patch": 200, "order": "z-trans"},
]


def on(coords, device="cpu"):
    return ts3.SparseTensor(torch.ones(len(coords), 1), coords).to(device)


def uneven(channels, device, dtype, lengths=(430, 0, 7, 200, 1, 0)):
    """Samples that are empty, below a patch, of whole patches and longer, with their rows mixed."""
    parts = [random_coords(rows, (12, 12, 12), 1, -5) for rows in lengths]
    coords = torch.cat([part + torch.tensor([b, 0, 0, 0]) for b, part in enumerate(parts)])
    feats = torch.randn(len(coords), channels).to(device, dtype).requires_grad_()
    coords = coords[torch.randperm(len(coords))].to(device)
    return ts3.SparseTensor(feats, coords, batch_size=len(lengths))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "low, depth",
    [(0, None), (0, 4), (0, 9), (-7, None), (2**30, None), (2**31 - 16, None), (0, 32)],
)
def test_curves(any_device, order, low, depth):
    coords = random_coords(300, (16, 9, 5), 3, low)
    rows = F.serialize(on(coords, any_device), order, depth=depth)
    assert torch.equal(rows.cpu(), serialized(coords, order, depth))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 33, 5000, 300_000])
def test_long_curves_equal_the_cpus(rows):
    coords = random_coords(rows, (300, 200, 9), 3)
    for order in ORDERS[::3]:
        assert torch.equal(*(F.serialize(on(coords, at), order).cpu() for at in ("cpu", "cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [33, 200_000])
def test_curves_that_are_sorted_together_equal_those_sorted_alone(rows):
    qkv = random_tensor(rows, 48, "cuda", torch.float16, (300, 200, 9))
    for name, order in zip(ORDERS, F.curve_orders(qkv, ORDERS)):
        assert torch.equal(*(F.attention(qkv, 1, patch=9, order=o).feats for o in (name, order)))


def test_the_first_cells_of_each_curve():
    """As Pointcept's are."""
    cube = torch.cartesian_prod(*map(torch.arange, (1, 2, 2, 2)))
    found = [F.serialize(on(cube), order, depth=1).tolist() for order in ORDERS]
    assert found[:2] == [[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 4, 5, 2, 3, 6, 7]]
    assert found[2:] == [[0, 1, 3, 2, 6, 7, 5, 4], [0, 1, 5, 4, 6, 7, 3, 2]]


def test_the_hilbert_curve_steps_to_a_neighbour(device):
    cube = torch.cartesian_prod(*map(torch.arange, (1, 16, 16, 16)))
    path = cube[F.serialize(on(cube, device), "hilbert", depth=4).cpu()]
    assert path.diff(dim=0).abs().sum(1).eq(1).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize(
    "width", [5, *(pytest.param(n, marks=pytest.mark.gpu) for n in (16, 32, 64, 72))]
)
@pytest.mark.parametrize("scope", SCOPES, ids=str)
def test_values_and_gradients(device, dtype, width, scope):
    qkv = uneven(3 * 2 * width, device, dtype)
    out = F.attention(qkv, 2, **scope)
    assert out.coords is qkv.coords and out.dtype == dtype
    reference = functools.partial(
        dense_attention, heads=2, allowed=allowed_pairs(qkv.coords, **scope)
    )
    assert_matches(out.feats, [qkv.feats], reference, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short_name)
@pytest.mark.parametrize("scale", [8.0, 0.01, 0.0, -0.5])
def test_other_scales(device, dtype, scale):
    qkv = uneven(48, device, dtype)
    allowed = allowed_pairs(qkv.coords, patch=150)
    out = F.attention(qkv, 1, patch=150, scale=scale).feats
    reference = functools.partial(dense_attention, heads=1, allowed=allowed, scale=scale)
    assert_matches(out, [qkv.feats], reference, 5 * TOLERANCE[dtype])


@pytest.mark.parametrize(
    "dtype, width", [(torch.float16, 16), (torch.float16, 64), (torch.float64, 2)]
)
def test_long_samples(device, dtype, width):
    qkv = random_tensor(4300, 3 * width, device, dtype, (20, 20, 20))
    reference = functools.partial(dense_attention, heads=1, allowed=allowed_pairs(qkv.coords))
    inputs = [qkv.feats.requires_grad_()]
    assert_matches(F.attention(qkv, 1).feats, inputs, reference, 2 * TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("patch, scale", [(1024, None), (1024, 4.0), (1001, None), (850, 0.5)])
def test_long_patches_of_narrow_heads(dtype, patch, scale):
    """They have their own kernels. With a large scale, later scores dwarf the first ones."""
    qkv = uneven(3 * 2 * 16, "cuda", dtype, (1700, 1030, 1024, 605))
    outs = [F.attention(qkv, 2, patch=patch, scale=scale).feats for _ in range(3)]
    if can_attend(0):  # torch's kernels add in any order
        grads = (torch.autograd.grad(out.square().sum(), qkv.feats)[0] for out in outs[1:])
        assert torch.equal(*grads)
    allowed = allowed_pairs(qkv.coords, patch=patch)
    reference = functools.partial(dense_attention, heads=2, allowed=allowed, scale=scale)
    assert_matches(outs[0], [qkv.feats], reference, (5 if scale else 2) * TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short_name)
def test_more_groups_than_a_grid_has_rows(device, dtype):
    qkv = random_tensor(70_000, 24, device, dtype, (50, 50, 50))
    assert_near(F.attention(qkv, 1, window=1).feats, qkv.feats[:, 16:], 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short_name)
@pytest.mark.parametrize("scope", SCOPES[:2] + SCOPES[-1:], ids=str)
def test_a_nan_stays_in_its_sample(device, dtype, scope):
    qkv = uneven(48, device, dtype)
    spoilt = (qkv.batch == 0)[:, None]
    out = F.attention(
        qkv.replace_feats(qkv.feats + torch.where(spoilt, torch.nan, 0).to(dtype)), 1, **scope
    )
    for result in (out.feats, *torch.autograd.grad(out.feats.sum(), qkv.feats)):
        assert torch.equal(result.isnan(), spoilt.expand_as(result))


@pytest.mark.gpu
@pytest.mark.parametrize("place", [200, 209, 218])
def test_a_late_key_that_is_nan_or_dwarfs_the_others(place):
    """In a tile that reuses the earlier ones' maxima, where some exponentials are polynomials."""
    coords = torch.cartesian_prod(*map(torch.arange, (1, 1, 1, 512))).cuda()
    feats = torch.rand(512, 48, device="cuda").half()
    feats[place, 16:32] = 50
    out = F.attention(ts3.SparseTensor(feats, coords), 1).feats
    assert_near(out, feats[place, 32:].expand_as(out), 1e-3)
    feats[place, 16] = torch.nan
    assert F.attention(ts3.SparseTensor(feats, coords), 1).feats.isnan().all()


def test_dropout_keeps_the_mean_and_its_gradient(device):
    qkv = random_tensor(6000, 3, device, shape=(20, 20, 20)).unbind()[0]
    feats = torch.tensor([0.0, 0, 1], device=device).repeat(len(qkv.feats), 4).view(-1, 4, 3).mT
    feats = feats.flatten(1).requires_grad_()
    out = F.attention(qkv.replace_feats(feats), 4, dropout=0.5).feats
    assert 1e-3 < out.std() < 0.1 and abs(out.mean() - 1) < 0.01
    assert_near(
        torch.autograd.grad(out.square().sum(), feats)[0].sum(), 2 * out.square().sum(), 1e-4
    )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"heads": 4}, "3 \\* heads \\* D"),
        ({"heads": 0}, "heads"),
        ({"window": 2, "patch": 2}, "not both"),
        ({"shift": 1}, "needs window"),
        ({"order": "hilbert"}, "need patch"),
        ({"window": 0}, "window"),
        ({"patch": 0}, "patch"),
        ({"patch": 2, "order": "morton"}, "order"),
        ({"patch": 2, "depth": 2}, "at least 3"),
        ({"scale": float("nan")}, "scale"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        F.attention(random_tensor(100, 6), **{"heads": 2, **options})


def test_the_layer_equals_torchs_within_a_sample(device):
    x = random_tensor(100, 8, device, torch.float64).unbind()[0]
    layer = spnn.Attention(8, 2, dropout=0.5).to(device).double().eval()
    theirs = torch.nn.MultiheadAttention(8, 2).to(device).double()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), layer.state_dict().values())))
    assert_near(layer(x).feats, theirs(x.feats, x.feats, x.feats)[0], 1e-12)


def transformer():
    return spnn.Sequential(
        spnn.Attention(32, 2, window=4, shift=2),
        spnn.LayerNorm(32),
        spnn.Attention(32, 2, patch=50, order="hilbert"),
        spnn.MaxPool3d(2),
        spnn.Attention(32, 1),
    )


def test_flops_count_both_products(device):
    qkv = uneven(3 * 2 * 8, device, torch.float32, (64, 32))
    with FlopCounterMode(display=False) as counter:
        out = F.attention(qkv, 2, patch=16).feats
    assert counter.get_total_flops() == 2 * 2 * 96 * 16 * 2 * 8
    assert_near(out, F.attention(qkv, 2, patch=16).feats, 1e-5)


@selective_checkpoints
def test_selective_checkpointing(device):
    model, x = transformer().to(device), random_tensor(300, 32, device)
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [])
    call = functools.partial(checkpoint.checkpoint, model, use_reentrant=False, context_fn=contexts)
    assert_all_near(output_and_gradients(model, x, call), output_and_gradients(model, x), 1e-4)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*ran eagerly")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=short_name)
@pytest.mark.parametrize("shape", [None, 12])
def test_capture(dtype, shape):
    model = transformer().to("cuda", dtype)
    plain = copy.deepcopy(model)

    def scan(rows):
        return random_tensor(
            rows, 32, "cuda", dtype, (12, 12, 12), spatial_shape=shape, batch_size=3
        )

    fast = ts3.capture(model, scan(900))
    for x in map(scan, (1000, 40, 500)):
        results = output_and_gradients(model, x, fast)
        assert_all_near(results, output_and_gradients(plain, x), 20 * TOLERANCE[dtype])


def test_a_coarser_levels_curves_keep_the_finest_depth(device):
    x = ts3.SparseTensor(torch.randn(400, 6), random_coords(400, (16, 16, 16))).to(device)
    coarse, names = F.max_pool3d(x, 4, padding=0), ["hilbert", "z-trans"]
    orders = F.curve_orders(coarse, F.curve_orders(x, names))
    for name, order in zip(names, orders):
        expected = dense_attention(
            coarse.feats.cpu(), 1, allowed_pairs(coarse.coords, patch=9, order=name, depth=3)
        )
        assert_near(F.attention(coarse, 1, patch=9, order=order).feats, expected, 1e-5)
    with pytest.raises(ValueError, match="other voxels"):
        F.attention(x, 1, patch=9, order=orders[0])
    for other in (random_tensor(9, 6, device), F.max_pool3d(coarse, (2, 1, 2))):
        with pytest.raises(ValueError, match="pooled from"):
            F.curve_orders(other, orders)


def test_groups_go_with_the_last_tensor(device):
    x = random_tensor(100, 6, device)
    F.attention(x, 1, patch=9, order=F.curve_orders(x, ["z"])[0])
    F.attention(x, 1, window=2)
    sites = weakref.ref(x._voxels.sites)
    del x
    assert sites() is None


@pytest.mark.gpu
def test_the_kernels_repeat_bit_for_bit():
    qkv = uneven(96, "cuda", torch.float16)
    outs = [F.attention(qkv, 2, patch=150).feats for _ in range(3)]
    grads = [torch.autograd.grad(out.square().sum(), qkv.feats)[0] for out in outs]
    assert all(each.equal(results[0]) for results in (outs, grads) for each in results)


def test_a_long_sample_is_attended_in_pieces():
    coords = torch.cartesian_prod(*map(torch.arange, (1, 21, 21, 21))).int()
    feats = torch.randn(len(coords), 24, requires_grad=True)
    out = F.attention(ts3.SparseTensor(feats, coords), 1).feats
    expected = torch.nn.functional.scaled_dot_product_attention(*feats[None, None].chunk(3, 3))[
        0, 0
    ]
    grads = [torch.autograd.grad(result.sin().sum(), feats)[0] for result in (out, expected)]
    torch.testing.assert_close([out, grads[0]], [expected, grads[1]], rtol=1e-4, atol=1e-5)
