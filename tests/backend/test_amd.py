"""On ROCm a tensor says `is_cuda`, and no kernel can read it. An NVIDIA card plays that part."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import copy, warnings, torch
torch.version.hip = "6.2"
import torchsparse3d as ts3
torch.version.hip = None
from helpers import random_tensor
from op_cases import CASES, run
from torchsparse3d._self_check import CHECKS

assert not ts3.backend.has_cuda()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for case in CASES:
        drawn, results = case.arguments(), []
        for device in ("cuda", "cpu"):
            torch.manual_seed(0)
            results.append(run(case, case.prepared(drawn, device, torch.float64)))
        assert all(tensor.is_cuda for tensor in results[0]), case.name
        torch.testing.assert_close(*results, check_device=False, msg=case.name)
    for check in CHECKS.values():
        check("cuda")
    network = ts3.models.MinkUNet(4, 3, 0.25).double()
    x = random_tensor(500, 4, "cpu", torch.float64)
    torch.testing.assert_close(copy.deepcopy(network).cuda()(x.cuda()).cpu(), network(x))
assert len([warning for warning in caught if "AMD" in str(warning.message)]) == 1
"""


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_every_op_goes_through_the_cpu_with_one_warning():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
