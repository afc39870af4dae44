"""What holds for every public op. Its float64 result on the CPU is the reference here; each op's
own tests check that against an independent one."""

import inspect

import pytest
import torch
from helpers import FLOATS, TOLERANCE, dispatch_modes, random_tensor, short_name
from op_cases import (
    CASES,
    FUNCTIONS,
    METHODS,
    Sizes,
    assert_agree,
    assert_identical,
    backward,
    map_tensors,
    run,
    tensors_in,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F
from torchsparse3d.backend.table_query import table_query
from torchsparse3d.nn.functional import rowwise


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


DIFFERENTIABLE = [case for case in CASES if case.wrt]
pytestmark = pytest.mark.usefixtures("exact_float32")


def test_every_public_function_has_a_case():
    public = {name for name in F.__all__ if not inspect.isclass(getattr(F, name))}
    public -= set(rowwise.__all__)  # torch's own functions, which test_layers.py compares
    public -= {"curve_orders"}  # it gives no tensor
    assert public - {case.op for case in FUNCTIONS} == set()


def reference(case, arguments):
    return run(case, case.prepared(arguments, "cpu", torch.float64))


@each(CASES)
def test_devices_agree_at_every_size(case, any_device):
    for n, m in [(23, 5), (1, 1), (0, 3), (3, 0), (0, 0)]:
        arguments = case.arguments(Sizes(n, m), any_device, torch.float32)
        results = run(case, arguments)
        assert {result.device.type for result in results} == {any_device}
        assert_agree(results, reference(case, arguments), case.error * TOLERANCE[torch.float32])
        assert not any(result.cpu().isnan().any() for result in results)


@pytest.mark.gpu
@each(CASES)
def test_devices_agree_on_a_larger_input(case):
    """Large and wide enough for the tiled, tensor-core and tree kernels."""
    sizes = Sizes(70, 70) if case.op == "earth_mover_distance" else Sizes(2500, 300, 64)
    for dtype in (torch.float32, torch.float16):
        arguments = case.arguments(sizes, "cuda", dtype)
        outputs = case(arguments)
        expected = case(case.prepared(arguments, "cpu", torch.float32, grad=False))
        assert_agree(outputs, expected, 2 * case.error * TOLERANCE[dtype])
        assert not any(grad.isnan().any() for grad in backward(case, arguments, outputs))


@each(CASES)
def test_dtypes(case, device):
    for dtype in FLOATS:
        arguments = case.arguments(Sizes(), device, dtype)
        outputs = case(arguments)
        wide = torch.promote_types(dtype, torch.float32) if case.precision == "wide" else dtype
        integers = {torch.int64, torch.int32, torch.bool}
        assert {out.dtype for out in outputs} - integers <= {wide}
        expected = reference(case, arguments)
        assert_agree(outputs, expected[: len(outputs)], case.error * TOLERANCE[wide])
        grads = backward(case, arguments, outputs)
        assert_agree(grads, expected[len(outputs) :], 2 * case.error * TOLERANCE[dtype])


@each(CASES)
@pytest.mark.parametrize("low", FLOATS[:2], ids=short_name)
def test_autocast(case, device, low):
    arguments = case.arguments(Sizes(), device, torch.float32)
    plain = run(case, arguments)
    with torch.autocast(device, low):
        outputs = case(arguments)
        inside = run(case, arguments)
        wide = case(case.prepared(arguments, device, torch.float64))
    results = outputs + backward(case, arguments, outputs)
    assert_agree(inside, results, TOLERANCE[low])
    assert all(out.dtype == torch.float64 for out in wide if out.is_floating_point())
    if case.precision == "autocast":
        # A float32 skip connection widens the sum, as it does in torch.
        assert outputs[0].dtype == (torch.float32 if case.name == "ResidualBlock" else low)
        assert_agree(results, plain, 3 * case.error * TOLERANCE[low])
    else:
        assert [result.dtype for result in results] == [result.dtype for result in plain]
        assert_agree(results, plain, 1e-6)


def strided(tensor):
    """The same values in reversed dimension order, with gaps."""
    order = list(reversed(range(tensor.dim())))
    room = tensor.new_full((*tensor.shape[::-1], 2), 77)
    return room[..., 1].permute(order).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def misaligned(tensor):
    room = tensor.new_full((tensor.numel() + 1,), 77)
    return room[1:].view(tensor.shape).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


@each(CASES)
@pytest.mark.parametrize("layout", [strided, misaligned])
def test_any_memory_layout_is_read_and_left_unchanged(case, device, layout):
    for dtype in (torch.float32, torch.float16):
        arguments = case.arguments(Sizes(c=16), device, dtype)
        given, projections = map_tensors(layout, arguments), []

        def keep(projection, projections=projections):
            projections.append((layout(projection), projection))
            return projections[-1][0]

        outputs = case(given)
        results = outputs + backward(case, given, outputs, keep)
        assert_agree(results, run(case, arguments), case.error * TOLERANCE[dtype])
        assert_identical(tensors_in(given), tensors_in(arguments))
        for pair in projections:
            assert_identical(*pair)


@each(CASES)
@pytest.mark.no_sanitizer
def test_results_own_their_memory(case, device):
    arguments = case.arguments(Sizes(), device, torch.float32)
    expected = [result.detach().clone() for result in run(case, arguments)]
    for out in case(arguments):
        if out.dtype != torch.int32:  # coordinates are read-only
            out.zero_()
    assert_agree(run(case, arguments), expected, 1e-6)


@each(DIFFERENTIABLE)
@pytest.mark.no_sanitizer
def test_an_edit_before_backward_is_harmless_or_refused(case, device):
    """As when a loader refills its buffers, or a result is clamped in place."""
    drawn = case.draw(Sizes())
    arguments = case.prepared(drawn, device, torch.float32)
    outputs = case(arguments)
    expected = backward(case, arguments, outputs)
    for position in range(len(tensors_in(arguments)) + len(outputs)):
        arguments = case.prepared(drawn, device, torch.float32)
        outputs = case(arguments)
        edited = (tensors_in(arguments) + outputs)[position]
        edited.detach().copy_(edited.detach().flatten().roll(1).view(edited.shape))
        try:
            gradients = backward(case, arguments, outputs)
        except RuntimeError as error:
            assert "inplace" in str(error).replace("in-place", "inplace")
        else:
            assert_agree(gradients, expected, case.error * TOLERANCE[torch.float32])


def as_function(case, arguments):
    """The op as a function of its differentiable tensors."""

    def function(*leaves):
        leaves = iter(leaves)
        given = {name: map_tensors(lambda _: next(leaves), arguments[name]) for name in names}
        return tuple(out for out in case({**arguments, **given}) if out.is_floating_point())

    names = case.wrt.split()
    return function


# Its gradient holds the soft matching fixed, so it is not the derivative of its value.
@each([case for case in DIFFERENTIABLE if not case.name.endswith("approxmatch")])
@pytest.mark.no_sanitizer
def test_gradcheck(case, device):
    arguments = case.arguments(Sizes(), device)
    function, leaves = as_function(case, arguments), case.leaves(arguments)
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, nondet_tol=1e-12)


@each(DIFFERENTIABLE)
@pytest.mark.no_sanitizer
def test_second_derivatives_are_right_or_refused(case, device):
    arguments = case.arguments(Sizes(), device)
    function, leaves = as_function(case, arguments), case.leaves(arguments)
    if case.twice:
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, nondet_tol=1e-12)
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(function(*leaves)[0].sum(), leaves, create_graph=True)


@each(DIFFERENTIABLE)
def test_each_input_alone_can_want_a_gradient(case, device):
    arguments = case.arguments(Sizes(), device)
    function, leaves = as_function(case, arguments), case.leaves(arguments)

    def loss(inputs):
        return sum(out.sin().sum() for out in function(*inputs))

    for leaf, expected in zip(leaves, torch.autograd.grad(loss(leaves), leaves)):
        alone = [other if other is leaf else other.detach() for other in leaves]
        assert_agree(torch.autograd.grad(loss(alone), leaf), [expected], 1e-10)


@each(DIFFERENTIABLE)
@pytest.mark.no_sanitizer
def test_forward_mode_is_right_or_refused(case, device):
    arguments = case.arguments(Sizes(), device, grad=False)
    function, leaves = as_function(case, arguments), case.leaves(arguments)
    steps = [torch.randn_like(leaf) for leaf in leaves]
    with forward_ad.dual_level(), torch.no_grad():
        try:
            out = function(*map(forward_ad.make_dual, leaves, steps))[0]
        except NotImplementedError as error:
            assert "forward" in str(error)
            return
        tangent = forward_ad.unpack_dual(out).tangent
    moved = function(*(leaf + 1e-7 * step for leaf, step in zip(leaves, steps)))[0]
    assert_agree([tangent], [(moved - function(*leaves)[0]) / 1e-7], 1e-4)


@each(FUNCTIONS)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.no_sanitizer
def test_a_jit_trace_is_right_or_refused(case, device):
    first, second = (case.arguments(Sizes(), device, grad=False) for _ in range(2))
    names = [name for name, value in first.items() if tensors_in(value)]

    def function(*tensors):
        tensors = iter(tensors)
        return tuple(
            case({**first, **{n: map_tensors(lambda _: next(tensors), first[n]) for n in names}})
        )

    first_inputs, inputs = (tensors_in([given[n] for n in names]) for given in (first, second))
    try:
        traced = torch.jit.trace(function, tuple(first_inputs), check_trace=False)
    except RuntimeError as error:
        assert "cannot record" in str(error)
    else:
        assert_agree(traced(*inputs), function(*inputs), 1e-10)


@each(FUNCTIONS + METHODS)
@pytest.mark.no_sanitizer
@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=short_name)
def test_the_default_device_and_dtype_do_not_matter(case, device, default):
    arguments = case.arguments(Sizes(), device, torch.float32)
    expected = run(case, arguments)
    torch.set_default_dtype(default)
    try:
        with torch.device("meta"):
            outputs = case(arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    results = outputs + backward(case, arguments, outputs)
    assert [result.dtype for result in results] == [result.dtype for result in expected]
    assert_agree(results, expected, 1e-6)


@each(CASES)
@pytest.mark.no_sanitizer
def test_inference_mode_then_training(case, device):
    drawn = case.draw(Sizes())
    arguments = case.prepared(drawn, device, torch.float32)
    with torch.inference_mode():
        outputs = case(arguments)
        made_there = case(case.prepared(drawn, device, torch.float32, grad=False))
    results = run(case, arguments)
    assert_agree(outputs, results[: len(outputs)], 1e-5)
    assert_agree(made_there, outputs, 1e-5)
    assert_agree(results, reference(case, arguments), case.error * TOLERANCE[torch.float32])


def assert_repeats(case, device):
    small = device == "cpu" or case.name.endswith("certified")
    drawn = case.draw(Sizes(300, 40, 5) if small else Sizes(3000, 200, 32))
    first, *others = (run(case, case.prepared(drawn, device, torch.float32)) for _ in range(3))
    assert not any(result.isnan().any() for result in first)
    for other in others:
        assert_identical(other, first)


@each(CASES)
def test_repeats_bit_for_bit_under_the_deterministic_flag(case, device, deterministic):
    assert_repeats(case, device)


ATOMIC_GRADIENTS = ("attention", "max_pool3d", "nn_distance", "chamfer", "3d-dense", "RoIGridPool")


@pytest.mark.gpu
@each([case for case in CASES if not any(name in case.name for name in ATOMIC_GRADIENTS)])
def test_repeats_bit_for_bit_without_the_flag(case):
    assert_repeats(case, "cuda")


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "torchsparse3d":
            self.calls.setdefault(operator, []).append(args)
        return operator(*args, **kwargs or {})


def operator_calls(device):
    with OperatorCalls() as recorder:
        for case in CASES:
            run(case, case.arguments(Sizes(), device, torch.float32))
        F.max_pool3d(random_tensor(9, 3, device), 2)  # without a gradient it has its own
        points = torch.rand(9, 3, device=device)  # only a stand-in calls this one
        table = torch.arange(8, dtype=torch.int32, device=device).view(1, 2, 2, 2)
        table_query(table, points, points, table.new_zeros(9, 4), (1, 1, 1), 0.5, 4)
    return recorder.calls


@pytest.mark.no_sanitizer
@dispatch_modes
def test_opcheck(device):
    calls = operator_calls(device)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if "torchsparse3d" in name}
    only_in_a_trace = {"torchsparse3d::traced_conv_table"}
    assert {operator.name() for operator in calls} == registered - only_in_a_trace
    for operator, (first, *others) in calls.items():
        torch.library.opcheck(operator, map_tensors(torch.Tensor.detach, first))
        for arguments in others:
            checks = ("test_schema", "test_faketensor")
            detached = map_tensors(torch.Tensor.detach, arguments)
            torch.library.opcheck(operator, detached, test_utils=checks)


@each([case for case in FUNCTIONS if case.name != "conv3d-transposed"])
def test_a_bad_tensor_is_named(case, device):
    arguments = case.arguments(Sizes(), device, grad=False)
    given = [name for name, value in arguments.items() if tensors_in(value)]
    for name in given:
        value = arguments[name]
        faults = [[1.0]]
        if len(given) > 1:
            faults.append(value.to("meta"))
        if not isinstance(value, ts3.SparseTensor):
            faults.append(value.to(torch.complex64))
        for fault in faults:
            with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
                case({**arguments, name: fault})
