"""Ctrl-C stops a long call on the CPU. Each of these calls would run for many seconds."""

import contextlib
import os
import signal
import threading
import time
from functools import partial

import pytest
import torch

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F


def clouds(*shape):
    return torch.rand(2, *shape).unbind()


def crossing_boxes(count):
    """Long, thin and all through one place, so that no search can pass over any."""
    boxes = torch.tensor([0.0, 0, 0, 9, 1e-6, 1, 0]).repeat(count, 1)
    boxes[:, 6] = torch.rand(count)
    return boxes


def emd_with_one_long_pair(size):
    """The calling thread is done with its pair long before the other thread is."""
    lengths = torch.tensor([size // 30 + 1, size])
    x, y = clouds(2, size, 3)
    return partial(F.earth_mover_distance, x, y, tol=1e-4, x_lengths=lengths, y_lengths=lengths)


def convolution(size):
    coords = torch.cartesian_prod(*map(torch.arange, (1, 30, 30, size // 900 + 1))).int()
    x, weight = (
        ts3.SparseTensor(torch.rand(len(coords), 256), coords),
        torch.rand(256, 256, 7, 7, 7),
    )
    return lambda: F.conv3d(x, weight).feats


def attention(size):
    coords = torch.cartesian_prod(*map(torch.arange, (1, 30, 30, size // 900 + 1))).int()
    qkv = ts3.SparseTensor(torch.rand(len(coords), 192), coords)
    return lambda: F.attention(qkv, 1).feats


def attention_grad(size):
    coords = torch.cartesian_prod(*map(torch.arange, (1, 30, 30, size // 3000 + 1))).int()
    feats = torch.rand(len(coords), 192, requires_grad=True)
    total = F.attention(ts3.SparseTensor(feats, coords), 1).feats.square().sum()
    return lambda: torch.autograd.grad(total, feats, retain_graph=True)[0]


def ball_indices(x):
    return F.ball_query(x, x, 0.01, 2).indices


def roi_pool(size):
    rois = torch.tensor([0.0, 0, 0, 0, 99, 99, 99]).repeat(size // 10, 1)
    return partial(F.roi_pool3d, torch.rand(1, 1, 100, 100, 100), rois, 1)


CALLS = {
    "emd": lambda n: partial(F.earth_mover_distance, *clouds(n, 3), tol=0),
    "emd of unequal sizes": lambda n: partial(
        F.earth_mover_distance, torch.rand(n, 3), torch.rand(n - 1, 3), tol=0
    ),
    "emd with one long pair": emd_with_one_long_pair,
    "approxmatch": lambda n: partial(F.earth_mover_distance, *clouds(n, 3), method="approxmatch"),
    "farthest points": lambda n: partial(F.farthest_point_sample, torch.rand(4 * n, 6), 4 * n),
    "chamfer": lambda n: partial(F.chamfer_distance, *clouds(2 * n, 8)),
    "ball query": lambda n: partial(ball_indices, torch.rand(4 * n, 6)),
    "nms": lambda n: partial(F.nms_bev, crossing_boxes(n), torch.rand(n), 0.5),
    "points in boxes": lambda n: partial(
        F.points_in_boxes, torch.rand(4 * n, 3), crossing_boxes(n)
    ),
    "roi pool": roi_pool,
    "convolution": convolution,
    "attention": attention,
    "attention's gradient": attention_grad,
}


@contextlib.contextmanager
def ctrl_c_soon(handler):
    """Yields a list that gets the process's CPU time at the signal."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    sent = []

    def send():
        sent.append(time.process_time())
        os.kill(os.getpid(), signal.SIGINT)

    timer, previous = threading.Timer(0.4, send), signal.signal(signal.SIGINT, handler)
    timer.start()
    try:
        yield sent
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_the_call_and_the_next_one_works(name, threads):
    short, long = CALLS[name](60), CALLS[name](60_000)
    expected = short()
    with ctrl_c_soon(signal.default_int_handler) as sent, pytest.raises(KeyboardInterrupt):
        long()
    assert time.process_time() - sent[0] < threads  # CPU time, which a busy machine leaves alone
    assert torch.equal(short(), expected)


def test_a_handler_that_does_not_raise_lets_the_call_finish(threads):
    x, handled = torch.rand(2, 20_000, 6), []
    with ctrl_c_soon(lambda *_: handled.append(F.farthest_point_sample(x, 100))):
        while not handled:
            chosen = F.farthest_point_sample(x, 20_000)
    assert torch.equal(chosen[:, :100], handled[0])
    assert all(len(row.unique()) == 20_000 for row in chosen)
