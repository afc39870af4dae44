"""Threads, streams and a second GPU give the results of the plain run."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import SmallUNet, assert_all_near, output_and_gradients, random_tensor
from op_cases import CASES, Sizes, assert_agree, assert_identical, map_tensors, run, tensors_in

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
pytestmark = pytest.mark.usefixtures("exact_float32")


def in_two_threads(work, device):
    barrier = threading.Barrier(2, timeout=60)

    def start(number):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            barrier.wait()
            result = work(number)
            if device == "cuda":
                torch.cuda.current_stream().synchronize()
            return result

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, range(2)))


def test_two_threads_run_every_op(device):
    drawn = [[(case, case.draw(Sizes(n, 9))) for case in CASES] for n in (40, 70)]

    def work(number):
        return [
            run(case, case.prepared(given, device, torch.float32)) for case, given in drawn[number]
        ]

    for number, results in enumerate(in_two_threads(work, device)):
        for result, expected in zip(results, work(number)):
            assert_agree(result, expected, 1e-5)


def test_two_threads_build_the_maps_of_one_tensor(device):
    model = SmallUNet().to(device)
    models = [copy.deepcopy(model) for _ in range(2)]
    for _ in range(10):
        x = random_tensor(3000, 2, device, shape=(16, 16, 16))
        expected = output_and_gradients(model, ts3.SparseTensor(x.feats, x.coords))
        for results in in_two_threads(lambda n, x=x: output_and_gradients(models[n], x), device):
            assert_all_near(results, expected, 0)


def test_results_do_not_depend_on_the_thread_count():
    model, x = SmallUNet(16), random_tensor(5000, 2, shape=(16, 16, 16))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(output_and_gradients(model.down[0], model.stem[0](x).detach()))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


def delay_the_stream():
    torch.cuda._sleep(20_000_000)


@pytest.mark.gpu
@each_case
def test_on_a_side_stream_behind_slow_work(case):
    arguments = case.arguments(Sizes(), "cuda", torch.float32)
    expected = run(case, arguments)
    late = case.prepared(map_tensors(torch.zeros_like, arguments), "cuda", torch.float32)
    torch.cuda.synchronize()
    # A kernel that strays to the default stream runs either too early or after the comparison.
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_the_stream()
        for tensor, value in zip(tensors_in(late), tensors_in(arguments)):
            tensor.data.copy_(value)
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(60_000_000)
        assert_agree(run(case, late), expected, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("first_is_default", [False, True])
def test_a_map_that_one_stream_is_building_is_safe_on_another(first_is_default):
    model, x = SmallUNet().cuda().eval(), random_tensor(3000, 2, "cuda", shape=(16, 16, 16))
    weight = torch.randn(2, 2, 3, 3, 3, device="cuda")
    expected = F.conv3d(ts3.SparseTensor(x.feats, x.coords), weight, dilation=2).feats
    model(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(None if first_is_default else torch.cuda.Stream()):
        delay_the_stream()
        F.conv3d(x, weight, dilation=2)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(F.conv3d(x, weight, dilation=2).feats, expected)


@pytest.mark.gpu
def test_a_prefetched_tensor_outlives_the_work_on_it():
    weight, side = torch.randn(2, 2, 3, 3, 3, device="cuda"), torch.cuda.Stream()
    batch, later = (random_tensor(3000, 2, shape=(16, 16, 16)).pin_memory() for _ in range(2))
    expected = F.conv3d(batch.cuda(), weight).feats
    with torch.cuda.stream(side):
        x = batch.cuda(non_blocking=True)
        assert x.batch_size == 2  # which builds the index here
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    torch.cuda._sleep(200_000_000)
    out = F.conv3d(x, weight).feats
    del x
    with torch.cuda.stream(side):
        assert later.cuda(non_blocking=True).batch_size == 2
    assert torch.equal(out, expected)


def large_step():
    """Large enough that each kernel with a barrier across its grid asks for the whole GPU."""
    model, x = SmallUNet(32).cuda(), random_tensor(200_000, 2, "cuda", shape=(80, 80, 40))
    pool = ts3.nn.RoIGridPool([2], 1.0, radii=[2.0], grid_size=4).cuda()
    boxes = torch.rand(2000, 7, device="cuda") * torch.tensor([60, 60, 30, 4, 4, 4, 3]).cuda() + 1
    points, samples = x.coords[:, 1:].float(), torch.zeros(2000, dtype=torch.int64, device="cuda")

    def step():
        own = ts3.SparseTensor(x.feats, x.coords)
        pooled = pool([own], boxes, samples)
        torch.autograd.grad(pooled.square().sum(), list(pool.parameters()))
        in_boxes = F.roiaware_pool3d(points, x.feats, boxes[:200], 3)
        distance = F.chamfer_distance(points[None, :99_999], points[None, 99_999:])
        return [pooled, in_boxes, distance, F.serialize(own), *output_and_gradients(model, own)]

    return step


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_a_step_does_not_wait_for_a_kernel_on_another_stream():
    step, own, other = large_step(), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(own):
        expected, _, _ = step(), step(), step()  # loading and allocating do wait
        torch.cuda._sleep(1)
        own.synchronize()
        with torch.cuda.stream(other):
            torch.cuda._sleep(6_000_000_000)
        results = step()
        own.synchronize()
        assert not other.query()
        assert_identical(results, expected)


@pytest.mark.gpu
def test_a_step_on_a_part_of_the_gpu_changes_no_bit():
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    step = large_step()
    expected = step()
    torch.cuda.synchronize()
    part = contexts.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    part.set_context()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # the context is this thread's
            results = step()
        torch.cuda.synchronize()
    finally:
        part.pop_context()
    assert_identical(results, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_the_current_one():
    for case in CASES:
        drawn = case.draw(Sizes())
        results = run(case, case.prepared(drawn, "cuda:1", torch.float32))
        assert torch.cuda.current_device() == 0
        assert {result.device.index for result in results} == {1}
        assert_agree(results, run(case, case.prepared(drawn, "cuda:0", torch.float32)), 1e-5)
