"""A torch that lacks a private name costs speed, and changes no result."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsparse3d
from torchsparse3d import _torch

TRAINING_STEP = """
import sys, torch, torchsparse3d as ts3
torch.manual_seed(0)
torch.set_num_threads(2)
model = ts3.models.MinkUNet(3, 4, 0.125)
points = torch.rand(3000, 3) * 20
out = model(ts3.nn.functional.voxelize(points, points, 1.0)[0])
(out.square().mean() + ts3.nn.functional.chamfer_distance(out[:, :3], points)).backward()
torch.save([out.detach(), *(p.grad for p in model.parameters()), *model.buffers()], sys.argv[1])
"""


@pytest.mark.no_sanitizer
def test_the_fallbacks_change_no_bit(tmp_path):
    for forced in "01":
        path = os.pathsep.join(sys.path)
        environment = {**os.environ, "_TS3D_FALLBACKS": forced, "PYTHONPATH": path}
        command = [sys.executable, "-c", TRAINING_STEP, tmp_path / forced]
        subprocess.run(command, env=environment, check=True)
    results = [torch.load(tmp_path / forced, weights_only=True) for forced in "01"]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_no_other_file_uses_a_private_name_of_torch():
    private = re.compile(r"(?<![\w.])torch(\.\w+)*\._[a-zA-Z]|^from torch\S* import (.*, )?_", re.M)
    files = Path(torchsparse3d.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] in ([], ["_torch.py"])


def test_nested_results_flatten_without_torchs_help(monkeypatch):
    monkeypatch.setattr(_torch, "_pytree", None)
    leaves, rebuild = _torch.flatten({"a": (1, [2, None]), "b": (3,)}, str)
    assert leaves == [1, 2, None, 3]
    assert rebuild([4, 5, 6, 7]) == {"a": (4, [5, 6]), "b": (7,)}
