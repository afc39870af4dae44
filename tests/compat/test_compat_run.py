"""`python -m torchsparse3d run`, and which module each import name gives."""

import importlib
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torchsparse3d
from torchsparse3d import compat
from torchsparse3d.compat import _finder, _run

pytestmark = pytest.mark.no_sanitizer
ROOT = Path(torchsparse3d.__file__).parents[1]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def python(folder, *arguments, path=(ROOT,)):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def test_the_script_starts_as_it_would_alone(tmp_path):
    script = """
        import importlib.util, json, os, sys
        facts = [__name__, __file__, sys.argv, sys.path, sys.flags.optimize, os.environ["OWN"]]
        print(json.dumps([*facts, "torch" in sys.modules]))
        print(importlib.util.find_spec("knn_cuda") is not None, file=sys.stderr)
        sys.exit(7)
    """
    own = "import os; os.environ['OWN'] = 'ran'"
    write(tmp_path, {"tools/train.py": script, "site/sitecustomize.py": own})
    command, path = ["tools/train.py", "--with", "-m", "--", "-h"], (ROOT, tmp_path / "site")
    alone = python(tmp_path, "-O", *command, path=path)
    ours = python(tmp_path, "-O", "-m", "torchsparse3d", "run", *command, path=path)
    assert json.loads(ours.stdout) == json.loads(alone.stdout)
    assert (ours.returncode, alone.stderr, ours.stderr) == (7, "False\n", "True\n")


def test_a_module_and_the_workers_that_it_spawns(tmp_path):
    module = """
        import importlib.util, multiprocessing
        import spconv.pytorch as spconv
        from torchsparse.nn import Conv3d

        def report():
            print(spconv.__name__, Conv3d.__module__.split(".")[2], importlib.util.find_spec("emd"))

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=report)
            worker.start()
            worker.join()
    """
    write(tmp_path, {"tools/__init__.py": "", "tools/train.py": module})
    options = ["--with", "spconv, torchsparse14", "-m", "tools.train"]
    done = python(tmp_path, "-m", "torchsparse3d", "run", *options)
    assert done.stdout.split() == ["torchsparse3d.compat.spconv", "torchsparse14", "None"], done


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["--with", "spconv,pointnet", "a.py"], "must be one of .*'pointnet2'.*got 'pointnet'"),
        (["--with", "torchsparse", "--with", "torchsparse14", "a.py"], "only one of"),
    ],
)
def test_bad_commands(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _run.run(arguments)
    assert re.search(message, capsys.readouterr().err)


@pytest.fixture
def folder(tmp_path, monkeypatch, no_stand_ins):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    return tmp_path


def is_ours(name):
    importlib.invalidate_caches()
    return importlib.import_module(name).__spec__.loader is _finder.STAND_INS


def test_which_module_wins(folder):
    own = ["emd.py", "pointnet2_ops/__init__.py", "pointnet2_ops/pointnet2_utils.py"]
    installed = ["site-packages/knn_cuda/__init__.py", "site-packages/torch_scatter/__init__.py"]
    write(folder, dict.fromkeys([*own, *installed, "chamfer/loss.py", "chamfer_3D.so"], ""))
    compat.install("emd", "pointnet2", "knn_cuda", "torch_scatter", "chamfer")
    for name in ["emd_cuda", "pointnet2_ops._ext", "knn_cuda", "chamfer", "chamfer_3D"]:
        assert is_ours(name), name
    for name in ["emd", "pointnet2_ops.pointnet2_utils", "torch_scatter", "chamfer.loss"]:
        assert not is_ours(name), name
    compat.install("emd", "pointnet2", "knn_cuda", "torch_scatter", "chamfer")


def test_a_real_extension_that_is_imported_already(folder):
    write(folder, {"site-packages/knn_cuda.py": ""})
    assert not is_ours("knn_cuda")
    with pytest.raises(RuntimeError, match="knn_cuda is imported already"):
        compat.install("emd", "knn_cuda")
    assert not _finder.STAND_INS.interface_of


def test_openpcdet_gets_its_compiled_modules_and_a_scorer_without_numba(folder):
    names = list(_finder.EXTENSIONS["pcdet"])
    packages = {name.rpartition(".")[0].replace(".", "/") + "/__init__.py": "" for name in names}
    scorer = "pcdet/datasets/kitti/kitti_object_eval_python/rotate_iou.py"
    write(folder, packages | {"pcdet/__init__.py": "from .version import __version__", scorer: "?"})
    compat.install("pcdet")
    assert all(map(is_ours, names)) and not is_ours("pcdet")
    assert sys.modules["pcdet"].__version__.startswith("0.6")


def test_names_that_are_not_served_say_what_to_use(folder):
    compat.install("pointops", "chamfer", "pointnet2")
    import gridding
    import pointnet2_ops
    import pointops

    assert callable(pointnet2_ops.pointnet2_utils.furthest_point_sample)
    with pytest.raises(AttributeError, match=r"no 'knnquery': use one of .*knn_query"):
        pointops.knnquery()
    with pytest.raises(NotImplementedError, match=r"GRNet.*build those extensions"):
        gridding.forward()


def test_what_torch_geometric_imports_from_torch_cluster(folder):
    compat.install("torch_cluster")
    from torch_cluster import graclus_cluster, grid_cluster, knn, knn_graph, random_walk  # noqa: F401

    assert "batch_size" in knn.__doc__  # it looks there to learn whether to pass one
    with pytest.raises(NotImplementedError, match="install torch-cluster"):
        graclus_cluster()
