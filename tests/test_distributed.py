"""Two gloo ranks against one process. On the GPU the ranks share a card."""

import copy
import datetime
import faulthandler
import functools
import gc
import itertools

import pytest
import torch
from helpers import SmallUNet, assert_all_near, on_x_axis, output_and_gradients, random_tensor
from op_cases import Sizes, grid_pool
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d._torch import join_process_group
from torchsparse3d.tasks._run import Run

pytestmark = pytest.mark.no_sanitizer
ROWS_BY_STEP = [(150, 90), (120, 0), (0, 1), (0, 0), (60, 200)]


def on_two_ranks(checks, device, folder):
    torch.multiprocessing.spawn(run_rank, (checks, device, folder / "rendezvous"), nprocs=2)


def run_rank(rank, checks, device, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=90)
    join_process_group("gloo", init_method=store.as_uri(), timeout=timeout, world_size=2, rank=rank)
    for check in checks:
        check(rank, device)
    gc.collect()  # a wrapper in a cycle would keep the group's threads running into the exit
    distributed.destroy_process_group()


def batches(device):
    """Both ranks' inputs for each step. Every rank draws the same."""
    for counts in ROWS_BY_STEP:
        yield [random_tensor(rows, 2, device, torch.float64, batch_size=2) for rows in counts]


def check_gradients_are_averaged(rank, device):
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        alone = SmallUNet().to(device).double()
        model = DistributedDataParallel(copy.deepcopy(alone), **options)
        for inputs in batches(device):
            first, second = (output_and_gradients(alone, x)[1:] for x in inputs)
            expected = [(a + b) / 2 for a, b in zip(first, second)]
            assert_all_near(output_and_gradients(model, inputs[rank])[1:], expected, 1e-10)


class EitherHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(spnn.Conv3d(2, 3) for _ in range(3))

    def forward(self, x, head):
        return {"scores": self.heads[head](x)}


def check_unused_parameters_are_found(rank, device):
    alone = EitherHead().to(device).double()
    model = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=True)
    for inputs in batches(device):
        alone.zero_grad()
        model.zero_grad()
        for head, x in enumerate(inputs):
            (alone(x, head)["scores"].feats.sum() / 2).backward()
        model(inputs[rank], rank)["scores"].feats.sum().backward()
        *grads, unused = (parameter.grad for parameter in model.parameters())
        assert_all_near(grads, [head.weight.grad for head in alone.heads[:2]], 1e-10)
        assert unused is None


def check_statistics_are_shared(rank, device):
    norm = nn.SyncBatchNorm.convert_sync_batchnorm(spnn.BatchNorm(1)).to(device)
    out = norm(on_x_axis(range(rank + 1), [[0], [2, 4]][rank], device)).feats
    assert out.flatten().tolist() == pytest.approx([[-1.2247], [0, 1.2247]][rank], abs=1e-4)


def check_synced_ranks_equal_one_batch(rank, device):
    alone = SmallUNet().to(device).double()
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)))
    for inputs in batches(device):
        out, *grads = output_and_gradients(model, inputs[rank])
        assert all(result.isfinite().all() for result in (out, *grads))
        rows = [len(x.feats) for x in inputs]
        whole, *summed = output_and_gradients(alone, ts3.sparse_collate(inputs))
        if sum(rows) > 1:
            expected = [whole.split(rows)[rank], *(grad / 2 for grad in summed)]
            assert_all_near([out, *grads], expected, 1e-6)
        assert all(buffer.isfinite().all() for buffer in model.buffers())


def check_an_empty_rank_under_autocast(rank, device):
    alone = spnn.Sequential(
        spnn.Conv3d(2, 4), spnn.BatchNorm(4), nn.BatchNorm1d(4), spnn.Conv3d(4, 2)
    )
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone.to(device)))
    inputs = [random_tensor(rows, 2, device) for rows in (100, 0)]
    with torch.autocast(device, torch.float16):
        out, *grads = output_and_gradients(DistributedDataParallel(model), inputs[rank])
        expected = output_and_gradients(alone, inputs[0])
    assert_all_near([out, grads[0]], [expected[0][: len(out)], expected[1] / 2], 2e-2)


def check_synced_roi_pooling(rank, device):
    alone = grid_pool(2).to(device).double()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    levels = [Sizes(40, c=2).voxels().unbind()[0].to(device) for _ in range(2)]
    for counts in ([3, 4], [5, 0]):
        boxes = Sizes(40).boxes(sum(counts)).to(device)
        batch = torch.arange(2).repeat_interleave(torch.tensor(counts)).to(device)
        expected = alone([ts3.sparse_collate(levels)], boxes, batch).split(counts)[rank]
        assert_all_near([model([levels[rank]], boxes.split(counts)[rank])], [expected], 1e-6)


def check_a_distributed_checkpoint_restores(folder, rank, device):
    def trained(steps, wrap):
        model = DistributedDataParallel(wrap(SmallUNet().to(device).double()))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for inputs in itertools.islice(batches(device), steps):
            output_and_gradients(model, inputs[rank])
            optimizer.step()
        return model, optimizer

    def tensors(model, optimizer):
        moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
        return [*model.parameters(), *model.buffers(), *moments]

    for number, wrap in enumerate([lambda model: model, torch.compile]):
        with torch.compiler.set_stance("force_eager"):
            saved, restored = trained(2, wrap), trained(1, wrap)
        for buffer in saved[0].buffers():  # the file holds one rank's
            distributed.broadcast(buffer, 0)
        place = folder / str(number)
        checkpoint.save(dict(zip("mo", get_state_dict(*saved))), checkpoint_id=place)
        state = dict(zip("mo", get_state_dict(*restored)))
        assert list(state["m"]) == list(SmallUNet().state_dict())
        state = copy.deepcopy(state)  # or loading would write on the model's own tensors
        checkpoint.load(state, checkpoint_id=place)
        set_state_dict(*restored, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_all_near(tensors(*restored), tensors(*saved), 0)

    for broadcast in (False, True):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        model = DistributedDataParallel(SmallUNet().to(device).double())
        whole = get_model_state_dict(saved[0], options=options)
        set_model_state_dict(model, {} if broadcast and rank else whole, options=options)
        assert_all_near(model.state_dict().values(), saved[0].state_dict().values(), 0)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot follow renamed keys")
def test_distributed_checkpoints(device, tmp_path):
    check = functools.partial(check_a_distributed_checkpoint_restores, tmp_path)
    on_two_ranks([check], device, tmp_path)


def test_ddp(device, tmp_path):
    checks = [check_gradients_are_averaged, check_unused_parameters_are_found]
    on_two_ranks(checks, device, tmp_path)


def gather_and_leave(rank, folder):
    # This timer needs no GIL, so it turns a deadlock into a failure that shows where.
    faulthandler.dump_traceback_later(90, exit=True)
    for attempt in range(30):  # the deadlock is a race
        store = (folder / str(attempt)).as_uri()
        join_process_group("gloo", init_method=store, world_size=2, rank=rank)
        ranks = Run(torch.device("cpu"), None, 0, None).gather(rank)
        distributed.destroy_process_group()
        assert ranks == [0, 1]


def test_leaving_straight_after_a_collective_does_not_hang(tmp_path):
    torch.multiprocessing.spawn(gather_and_leave, (tmp_path,), nprocs=2)


@pytest.mark.gpu
def test_sync_batch_norm(tmp_path):
    checks = [
        check_statistics_are_shared,
        check_synced_ranks_equal_one_batch,
        check_an_empty_rank_under_autocast,
        check_synced_roi_pooling,
    ]
    on_two_ranks(checks, "cuda", tmp_path)
