"""Lightning, Fabric and Accelerate train as a plain loop does, in each of their precisions."""

import copy

import pytest
import torch
from helpers import SmallUNet, assert_all_near, random_tensor
from torch.utils.data import DataLoader

import torchsparse3d as ts3
import torchsparse3d.nn as spnn

pytestmark = [
    pytest.mark.no_sanitizer,
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning"),
]
DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}
PRECISIONS = ["32-true", "64-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]


def loader():
    torch.manual_seed(1)
    scans = [random_tensor(100, 2).unbind()[0] for _ in range(4)]
    far = torch.tensor([0, 70_001, 0, 0])  # which no 16-bit float holds
    items = [{"x": ts3.SparseTensor(x.feats, x.coords + far)} for x in scans]
    return DataLoader(items, batch_size=2, collate_fn=ts3.sparse_collate_fn)


def loss_of(out):
    return out.feats.float().square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def assert_trained_plainly(trained, start, device, precision):
    bits, kind = precision.split("-")
    dtype = DTYPES[bits] if kind == "true" else torch.float32
    model = copy.deepcopy(start).to(device, dtype)
    optimizer = sgd(model)
    for batch in loader():
        with torch.autocast(device, DTYPES[bits] if kind == "mixed" else None, kind == "mixed"):
            loss = loss_of(model(batch["x"].to(device, dtype)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    tolerance = 0.02 if precision == "16-mixed" else 1e-6  # its loss is scaled
    assert_all_near(trained.state_dict().values(), model.state_dict().values(), tolerance)


def skip_if_not_offered(device, precision):
    if device == "cpu" and precision == "16-mixed":
        pytest.skip("these trainers offer it on CUDA alone")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_lightning(device, precision, tmp_path):
    lightning = pytest.importorskip("lightning")
    skip_if_not_offered(device, precision)

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(self.model(batch["x"]))

        def predict_step(self, batch):
            return self.model(batch["x"])

        def configure_optimizers(self):
            return sgd(self)

    start = SmallUNet()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision=precision,
        max_epochs=1,
        default_root_dir=tmp_path,
        **quiet,
    )
    task, twin = Task(copy.deepcopy(start)), Task(SmallUNet())
    trainer.fit(task, loader())
    outputs = trainer.predict(twin, loader(), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert_trained_plainly(twin.model, start, device, precision)
    assert all(out.coords.equal(batch["x"].coords) for out, batch in zip(outputs, loader()))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fabric(device, precision, tmp_path):
    lightning = pytest.importorskip("lightning")
    skip_if_not_offered(device, precision)
    fabric = lightning.Fabric(accelerator=device, devices=1, precision=precision)
    start, twin = SmallUNet(), SmallUNet()
    model = copy.deepcopy(start)
    model, optimizer = fabric.setup(model, sgd(model))
    for batch in fabric.setup_dataloaders(loader()):
        optimizer.zero_grad()
        fabric.backward(loss_of(model(batch["x"])))
        optimizer.step()
    fabric.save(tmp_path / "run", {"model": model})
    fabric.load(tmp_path / "run", {"model": (twin := fabric.setup(twin))})
    assert_trained_plainly(twin, start, device, precision)


@pytest.mark.parametrize(
    "mixed, precision", [("no", "32-true"), ("bf16", "bf16-mixed"), ("fp16", "16-mixed")]
)
def test_accelerate(device, mixed, precision, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    skip_if_not_offered(device, precision)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision=mixed, cpu=device == "cpu")
    start = SmallUNet()
    model = copy.deepcopy(start)
    model, optimizer, batches = accelerator.prepare(model, sgd(model), loader())
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(loss_of(model(batch["x"])))
        optimizer.step()
    accelerator.save_state(tmp_path)
    model.load_state_dict(SmallUNet().state_dict())
    accelerator.load_state(tmp_path)
    assert_trained_plainly(model, start, device, precision)


def test_mapping_over_a_tensor_keeps_its_voxels_and_their_levels(any_device):
    apply = pytest.importorskip("lightning_utilities").apply_to_collection
    x = random_tensor(50, 2, spatial_shape=8, batch_size=3)
    coarse = spnn.MaxPool3d(2)(x)
    moved = apply({"x": coarse}, torch.Tensor, lambda tensor: tensor.to(any_device).double())["x"]
    assert moved.dtype == torch.float64 and moved.coords.device.type == any_device
    assert (moved.stride, moved.spatial_shape, moved.batch_size) == ((2, 2, 2), (4, 4, 4), 3)
    assert spnn.Upsample()(moved).coords.cpu().equal(x.coords) and coarse.dtype == torch.float32
    with pytest.raises(AttributeError, match="coords cannot be assigned"):
        apply(x, torch.Tensor, lambda tensor: tensor + 1)
