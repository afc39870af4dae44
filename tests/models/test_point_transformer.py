"""Point Transformer V3 against the same network written out densely, on Pointcept's keys."""

import copy
import functools

import pytest
import torch
from helpers import (
    TOLERANCE,
    assert_all_near,
    assert_near,
    output_and_gradients,
    random_tensor,
    short_name,
)
from reference.point_transformer import NaiveNetwork
from torch.utils.checkpoint import checkpoint

import torchsparse3d as ts3
from torchsparse3d.backend.attention import can_attend

SMALL = {
    "order": ("z", "hilbert", "hilbert-trans"),
    "stride": (2, 2),
    "enc_depths": (2, 3, 2),
    "enc_channels": (16, 32, 32),
    "enc_num_head": (1, 2, 1),
    "enc_patch_size": (40, 24, 16),
    "dec_depths": (2, 1),
    "dec_channels": (16, 24),
    "dec_num_head": (1, 2),
    "dec_patch_size": (64, 64),
    "drop_path": 0.0,
    "shuffle_orders": False,
}


def small(classes=5, **changes):
    return ts3.models.PointTransformerV3(3, classes, **SMALL | changes)


def scan(rows, device, dtype=torch.float32, **options):
    return random_tensor(rows, 3, device, dtype, (15, 13, 7), **options)


@pytest.mark.parametrize(
    "changes",
    [{}, {"pre_norm": False, "qk_scale": 0.1}, {"stride": (4, 2), "enc_depths": (0, 1, 1)}],
    ids=str,
)
def test_values_and_gradients(device, changes):
    x = scan(300, device, torch.float64, spatial_shape=(15, 13, 7))
    model, naive = small(**changes).to(device).double(), NaiveNetwork(3, 5, **SMALL | changes)
    expected = naive(x.feats.cpu(), x.coords.cpu().long())
    model.load_state_dict(ts3.compat.convert_state_dict(naive.state, model, "pointcept"))
    assert_near(output_and_gradients(model, x)[0], expected, 1e-9)
    expected.sin().sum().backward()
    grads = {key: value if value.grad is None else value.grad for key, value in naive.state.items()}
    grads = ts3.compat.convert_state_dict(grads, model, "pointcept")
    for name, parameter in model.named_parameters():
        wanted = grads[name if name in grads else name.replace(".norm.", ".")]
        torch.testing.assert_close(parameter.grad.cpu(), wanted, rtol=1e-6, atol=1e-8)


def test_a_backbone_or_a_segmentor_loads_into_either():
    naive, x = NaiveNetwork(3, 5, **SMALL), scan(100, "cpu", torch.float64)
    expected = naive(x.feats, x.coords.long())
    wrapped = {f"module.{key}": value for key, value in naive.state.items()}
    backbone = {k.removeprefix("backbone."): v for k, v in naive.state.items() if "seg_" not in k}
    head = naive.state["seg_head.weight"], naive.state["seg_head.bias"]
    for state in (wrapped, {"state_dict": wrapped}, backbone):
        model = small(0).double()
        model.load_state_dict(ts3.compat.convert_state_dict(state, model, "pointcept"))
        assert_near(torch.nn.functional.linear(model(x), *head), expected, 1e-9)
    with pytest.warns(UserWarning, match="head keeps"):
        (model := small()).load_state_dict(
            ts3.compat.convert_state_dict(backbone, model, "pointcept")
        )


def test_the_default_network_has_pointcepts_size():
    with torch.device("meta"):
        model = ts3.models.PointTransformerV3(6, 0)
    assert sum(parameter.numel() for parameter in model.parameters()) == 46_166_272


@pytest.mark.parametrize("rows", [0, 1, 200])
@pytest.mark.parametrize("enc_mode", [False, True])
def test_every_random_option_trains(device, rows, enc_mode):
    options = {"drop_path": 0.5, "attn_drop": 0.1, "proj_drop": 0.1, "shuffle_orders": True}
    model = small(0, enc_mode=enc_mode, **options).to(device)
    x = scan(rows, device, batch_size=3)
    out, *grads = output_and_gradients(
        model, ts3.SparseTensor(x.feats, x.coords - x.coords.new_tensor([0, 7, 7, 7]), batch_size=3)
    )
    assert out.shape == (rows, 80 if enc_mode else 16)
    assert all(tensor.isfinite().all() for tensor in (out, *grads))


@pytest.mark.parametrize(
    "changes, name",
    [
        ({"stride": (3, 2)}, "stride"),
        ({"dec_depths": (1,)}, "dec_depths"),
        ({"order": ()}, "order"),
        ({"enc_num_head": (3, 1, 1)}, "heads"),
    ],
)
def test_bad_options(changes, name):
    with pytest.raises(ValueError, match=name):
        small(**changes)


@pytest.mark.parametrize("low, tolerance", [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_autocast(device, low, tolerance):
    model, x = small().to(device), scan(600, device)
    expected = output_and_gradients(model, x)
    results = output_and_gradients(model, x, torch.autocast(device, low)(model.forward))
    assert_near(results[0], expected[0], tolerance)
    grads = (torch.cat([grad.flatten() for grad in each[1:]]) for each in (results, expected))
    assert_near(*grads, 3 * tolerance)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*ran eagerly")
def test_capture():
    model = small().cuda().double()
    plain, fast = copy.deepcopy(model), ts3.capture(model, scan(900, "cuda", torch.float64))
    for rows in (1000, 200):
        x = scan(rows, "cuda", torch.float64)
        results = output_and_gradients(model, x, fast), output_and_gradients(plain, x)
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*ran eagerly")
def test_a_captured_network_shuffles_its_orders_anew():
    model, x = small(shuffle_orders=True, drop_path=0.3).cuda(), scan(900, "cuda")
    with torch.autocast("cuda", torch.float16):
        fast = ts3.capture(model, x)
        assert all(tensor.isfinite().all() for tensor in output_and_gradients(model, x, fast))
        with torch.no_grad():
            first, *others = (fast.eval()(x) for _ in range(5))
    assert any(not torch.equal(first, other) for other in others)


def one_level(channels=128, heads=8, **changes):
    """It has no pooling, where rounding could change which voxel wins and gets the gradient."""
    sizes = {"enc_channels": (channels,), "enc_num_head": (heads,), "enc_patch_size": (300,)}
    return small(stride=(), enc_depths=(3,), enc_mode=True, **sizes, **changes).cuda()


def saved_bytes(model, x):
    """Of the features that the backward pass needs."""
    sizes = {}

    def note(tensor):
        if len(x.feats) in tensor.shape:
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(sizes.values())


def watched(model):
    """A copy that runs layer by layer, and the list of its hooks' calls."""
    model, calls = copy.deepcopy(model), []
    for name, layer in model.named_modules():
        if name.endswith("fc1"):
            layer.register_forward_hook(lambda *_: calls.append(None))
    return model, calls


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"drop_path": 0.5, "qkv_bias": False, "qk_scale": 0.1}])
@pytest.mark.parametrize(
    "low, autocast, tolerance",
    [(torch.float16, True, 0.02), (torch.float16, False, 0.04), (torch.bfloat16, True, 0.15)],
)
def test_fused_blocks_equal_their_layers(changes, low, autocast, tolerance):
    for channels, heads in ((32, 2), (48, 3), (64, 4), (256, 8), (512, 8)):
        model = one_level(channels, heads, **changes)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
        (plain, calls), x = watched(model), scan(1500, "cuda")
        torch.manual_seed(1)
        expected = output_and_gradients(plain, x)
        if not autocast:
            model, x = model.to(low), x.to(low)
        torch.manual_seed(1)
        results = output_and_gradients(
            model, x, torch.autocast("cuda", low, autocast)(model.forward)
        )
        assert len(calls) == 3
        assert_all_near(results, expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", ["cuda", "sm80"], indirect=True)
@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize(
    "channels, heads, ratio", [(32, 2, 4), (64, 2, 1), (64, 4, 4), (128, 2, 3), (256, 16, 4)]
)
def test_a_blocks_row_kernels(kernel_device, low, channels, heads, ratio):
    """Against its layers in float64, with sums of 16 and 32 bits, and with or without a graph."""
    block = ts3.nn.PointTransformerBlock(channels, heads, 200, mlp_ratio=ratio).cuda()
    for parameter in block.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
    x = random_tensor(777, channels, "cuda", low, (15, 13, 7))
    expected = copy.deepcopy(block.to(low)).double()(x.to(torch.float64)).feats
    for with_grad in (False, True):
        with torch.set_grad_enabled(with_grad):
            results = [block.to(low)(x)]
            with torch.autocast("cuda", low):
                results += block.float()(x.float(), with_cast=True)
        for result in results:
            assert_near(result.feats, expected, 3 * TOLERANCE[low])


@pytest.mark.gpu
def test_a_block_whose_parameters_are_views_of_a_flat_buffer():
    block = ts3.nn.PointTransformerBlock(64, 4, 200).cuda().half()
    x = random_tensor(300, 64, "cuda", torch.float16)
    expected = block(x).feats
    for parameter in block.parameters():
        parameter.data = torch.nn.functional.pad(parameter.flatten(), (1, 0))[1:].view_as(parameter)
    assert torch.equal(block(x).feats, expected)


@pytest.mark.gpu
def test_fused_blocks_save_about_half_of_what_their_layers_do():
    if not can_attend(0):
        pytest.skip("the kernels need sm_80")
    model, x = one_level(), scan(2000, "cuda")
    with torch.autocast("cuda", torch.float16):
        assert saved_bytes(model, x) < 0.6 * saved_bytes(watched(model)[0], x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*ran eagerly")
@pytest.mark.parametrize("wrap", ["capture", "optimize", "checkpoint"])
def test_fused_blocks_in_other_modes(wrap):
    model = one_level().half()
    plain = copy.deepcopy(model)
    call = {
        "capture": lambda: ts3.capture(model, scan(900, "cuda", torch.float16)),
        "optimize": lambda: ts3.optimize(model),
        "checkpoint": lambda: functools.partial(checkpoint, model, use_reentrant=False),
    }[wrap]()
    for rows in (1000, 200):
        x = scan(rows, "cuda", torch.float16)
        assert_all_near(output_and_gradients(model, x, call), output_and_gradients(plain, x), 0.02)


def test_a_block_on_its_own(device):
    block, x = ts3.nn.PointTransformerBlock(4, 2, 16).to(device), random_tensor(90, 4, device)
    out, cast = block(x, ts3.nn.functional.curve_orders(x, ["z"])[0], x, with_cast=True)
    assert torch.equal(block(x).feats, out.feats) and torch.equal(cast.feats, out.feats)
    with pytest.raises(ValueError, match="context must be on x's voxels"):
        block(x, context=random_tensor(90, 4, device))
    with pytest.raises(ValueError, match="x has 8 channels"):
        block(ts3.cat([x, x]), context=x)
