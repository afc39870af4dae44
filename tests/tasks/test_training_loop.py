import json
import re
import signal

import pytest
import torch
from example_runs import call_main, run_script


class Stop(Exception):
    pass


def toy(out, *options, device="cpu", stop_at=None, on_step=None, **keywords):
    def stop(step, batch):
        if step == stop_at:
            raise Stop

    return call_main(
        "toy_example",
        "--out",
        out,
        "--device",
        device,
        *options,
        on_step=on_step or stop,
        **keywords,
    )


def load(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def assert_same_weights(a, b):
    torch.testing.assert_close(a["weights"], b["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("amp", ["off", "fp16", "bf16"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, device, amp):
    options = ["--amp", amp, "--steps", 14, "--hidden", 5, "--save-every", 3]
    whole = toy(tmp_path / "whole", *options, device=device)
    with pytest.raises(Stop):
        toy(tmp_path, *options, device=device, stop_at=9)
    assert load(tmp_path)["step"] == 6
    resumed = toy(tmp_path, "--resume", "--amp", amp, device=device)
    assert resumed["drawn"] == whole["drawn"][6:]
    assert_same_weights(resumed, whole)
    assert load(tmp_path)["scaler"] == load(tmp_path / "whole")["scaler"]
    assert bool(load(tmp_path)["scaler"]) == (amp == "fp16")


@pytest.mark.no_sanitizer
def test_resuming_after_a_kill_with_loader_processes(tmp_path):
    options = ["--out", tmp_path, "--device", "cpu", "--save-every", 2, "--steps", 24]
    threads = str(torch.get_num_threads())  # the order of torch's sums depends on it
    killed = run_script("tests/toy_example.py", *options, DIE_AT="4", OMP_NUM_THREADS=threads)
    assert killed.returncode == -signal.SIGKILL
    assert_same_weights(
        toy(tmp_path, "--resume", "--workers", 2), toy(tmp_path / "whole", "--steps", 24)
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_the_step_that_it_is_in(tmp_path, number):
    before = signal.getsignal(number)
    with pytest.raises(SystemExit, match="Stopped after step 5; --resume"):
        toy(
            tmp_path, "--save-every", 9, on_step=lambda n, _: n == 5 and signal.raise_signal(number)
        )
    assert load(tmp_path)["step"] == 5 and signal.getsignal(number) is before
    assert_same_weights(toy(tmp_path, "--resume"), toy(tmp_path / "whole"))


@pytest.mark.no_sanitizer
@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs a signal's sender")
def test_terminating_the_loader_processes_too_still_saves(tmp_path):
    options = ["--out", tmp_path, "--device", "cpu", "--steps", 90, "--workers", 2]
    stopped = run_script("tests/toy_example.py", *options, TERMINATE_ALL_AT="5")
    assert "Stopped after step 5" in stopped.stderr and load(tmp_path)["step"] == 5


def test_a_resumed_run_s_data_may_move_but_not_appear(tmp_path):
    for name, options in {"simulated": [], "real": ["--data", "here"]}.items():
        with pytest.raises(Stop):
            toy(tmp_path / name, *options, stop_at=4, has_data=True)
    assert len(toy(tmp_path / "real", "--resume", "--data", "there", has_data=True)["drawn"]) == 9
    with pytest.raises(SystemExit, match="data is there, but the run to resume has None"):
        toy(tmp_path / "simulated", "--resume", "--data", "there", has_data=True)


@pytest.mark.gpu
def test_a_gpu_run_continues_on_the_cpu_and_back(tmp_path):
    with pytest.raises(Stop):
        toy(tmp_path, "--amp", "fp16", device="cuda", stop_at=4)
    with pytest.raises(Stop):
        toy(tmp_path, "--resume", stop_at=4)
    assert len(toy(tmp_path, "--resume", "--amp", "fp16", device="cuda")["drawn"]) == 6


def test_scoring_on_the_way_does_not_change_the_run(tmp_path, capsys, device):
    scored = toy(tmp_path, "--eval-every", 4, device=device)
    assert re.findall(r"After step (\d+):\nscore", capsys.readouterr().out) == ["4", "8"]
    assert_same_weights(scored, toy(tmp_path, device=device))


def test_every_epoch_has_each_sample_once_in_a_new_order(tmp_path):
    drawn = torch.tensor(toy(tmp_path, "--steps", 7)["drawn"]).view(2, 7)
    assert drawn.sort().values.tolist() == [list(range(7))] * 2
    assert not drawn[0].equal(drawn[1])


@pytest.mark.no_sanitizer
def test_two_ranks_split_the_data_and_agree(tmp_path, device):
    pytest.importorskip("matplotlib")
    shared = ["--device", device, *["--sync-bn"] * (device == "cuda")]
    tiny = [*shared, "--preset", "small", "--width", 0.125, "--steps", 2, "--batch-size", 1]
    commands = [
        ["toy_example", *shared, "--out", tmp_path, "--steps", 7, "--eval-every", 3],
        ["segment", *tiny, "--out", tmp_path / "segment", "--val-scans", 1, "--voxel-size", 0.5],
        ["detect", *tiny, "--out", tmp_path / "detect", "--val-scenes", 3],
        ["complete", *tiny, "--out", tmp_path / "complete", "--val-shapes", 3, "--points", 256],
    ]
    result = run_script("tests/examples_in_turn.py", json.dumps(commands, default=str), ranks=2)
    assert result.returncode == 0, result.stderr
    if device == "cpu":  # the threads of a group that is still alive can abort the exit
        assert result.stdout.count("group at exit: None") == 2
    assert result.stdout.count("Held-out scans: accuracy") == result.stdout.count("AP (R40)") == 1
    assert result.stdout.count("Held-out shapes, 3 scans") == 1
    assert len(list((tmp_path / "detect" / "refined").iterdir())) == 3
    first, second = torch.load(tmp_path / "ranks.pt")
    assert_same_weights(first, second)
    assert torch.tensor(first["drawn"] + second["drawn"]).flatten().bincount().tolist() == [4] * 7
    assert first["drawn"] != second["drawn"]
    assert sorted(first["scored"] + second["scored"]) == list(range(7))
    states = [own["cpu"] for own in load(tmp_path)["random"]]
    assert len(states) == 2 and not states[0].equal(states[1])
    assert_same_weights(
        toy(tmp_path, "--checkpoint", tmp_path / "checkpoint.pt", device=device), first
    )


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def fill_disk(contents, file):
        file.write(b"half")
        raise OSError("No space left on device")

    def on_step(step, batch):
        if step == 5:
            monkeypatch.setattr(torch, "save", fill_disk)

    with pytest.raises(SystemExit, match="No space left"):
        toy(tmp_path, on_step=on_step)
    assert load(tmp_path)["step"] == 4
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.pt"]


def test_diverged_weights_do_not_replace_good_ones(tmp_path):
    def poison(step, batch):
        if step == 5:
            batch["x"].fill_(torch.nan)

    with pytest.raises(SystemExit, match="not finite at step 5"):
        toy(tmp_path, on_step=poison)
    assert load(tmp_path)["step"] == 4


def test_a_new_run_keeps_the_earlier_checkpoints(tmp_path):
    for steps in (1, 2, 3):
        toy(tmp_path, "--steps", steps)
    names = ("checkpoint-1.pt", "checkpoint-2.pt", "checkpoint.pt")
    assert [torch.load(tmp_path / name)["step"] for name in names] == [1, 2, 3]


def test_a_finished_run_resumes_to_the_same_weights(tmp_path):
    done = toy(tmp_path)
    again = toy(tmp_path, "--resume")
    assert again["drawn"] == []
    assert_same_weights(again, done)


def test_unusable_checkpoints_are_named(tmp_path):
    path = tmp_path / "checkpoint.pt"
    with pytest.raises(SystemExit, match="no checkpoint at"):
        toy(tmp_path, "--resume")
    toy(tmp_path, "--steps", 2)
    with pytest.raises(SystemExit, match="steps is 5, but the run to resume has 2"):
        toy(tmp_path, "--resume", "--steps", 5)
    with pytest.raises(SystemExit, match="another model"):
        toy(tmp_path, "--checkpoint", path, "--hidden", 3)
    good, raw = load(tmp_path), path.read_bytes()
    for contents, message in [
        ({**good, "format": 3}, "has format 3"),
        ({**good, "example": "detect"}, "belongs to detect"),
        (good["model"], "not written by a task"),
    ]:
        torch.save(contents, path)
        with pytest.raises(SystemExit, match=message):
            toy(tmp_path, "--resume")
    for damaged in (raw[: len(raw) // 2], b"", b"some text"):
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match="damaged"):
            toy(tmp_path, "--resume")


@pytest.mark.parametrize(
    "device, message", [("gpu", "like cpu"), ("cuda:99", "CUDA devices"), ("xla", "no such device")]
)
def test_a_bad_device_is_named(tmp_path, device, message):
    with pytest.raises(SystemExit, match=message):
        toy(tmp_path, device=device)


def test_a_second_run_in_the_same_folder_is_refused_at_its_start(tmp_path):
    refused = []

    def start_another(step, batch):
        for options in ([], ["--resume"]) * (step == 3):
            with pytest.raises(SystemExit, match="another run is using"):
                toy(tmp_path, *options)
            refused.append(options)

    toy(tmp_path, on_step=start_another)
    assert len(refused) == 2 and load(tmp_path)["step"] == 12
    assert toy(tmp_path, "--resume")["drawn"] == []


def test_the_earlier_checkpoint_stays_until_a_new_one_exists(tmp_path):
    toy(tmp_path, "--steps", 3)
    with pytest.raises(Stop):
        toy(tmp_path, "--save-every", 9, stop_at=5)
    assert load(tmp_path)["step"] == 3
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint.pt"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_that_meets_a_bad_sample_saves_first(tmp_path, monkeypatch, workers):
    whole = toy(tmp_path / "whole")
    monkeypatch.setenv("BAD_SAMPLE", str(whole["drawn"][2][0]))
    with pytest.raises(SystemExit, match=r"error: .*sample \d is damaged"):
        toy(tmp_path, "--save-every", 9, "--workers", workers)
    assert load(tmp_path)["step"] == 2
    monkeypatch.delenv("BAD_SAMPLE")
    assert_same_weights(toy(tmp_path, "--resume"), whole)


def test_one_command_starts_a_requeued_job_and_continues_it(tmp_path):
    options = ["--resume", "auto", "--hidden", 5, "--steps", 9]
    with pytest.raises(Stop):
        toy(tmp_path, *options, stop_at=5)
    continued = toy(tmp_path, *options)
    assert len(continued["drawn"]) == 5
    assert_same_weights(continued, toy(tmp_path / "whole", *options))


def test_a_signal_does_not_wait_for_the_scores(tmp_path):
    def interrupt():
        signal.raise_signal(signal.SIGINT)
        raise Stop

    with pytest.raises(SystemExit, match="Stopped after step 4"):
        toy(tmp_path, "--eval-every", 4, "--save-every", 9, on_score=interrupt)
    assert_same_weights(toy(tmp_path, "--resume"), toy(tmp_path / "whole"))


def test_tensorboard_gets_losses_and_scores(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    toy(tmp_path, "--tensorboard", "--eval-every", 5)
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in log.Scalars("val/sum")] == [5, 10, 12]
    assert log.Scalars("loss/loss")[-1].step == 12
