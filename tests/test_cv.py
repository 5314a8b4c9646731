"""`slender cv`: what it plans, and real trainings that are killed, fail and go on."""

import json
import os
import re
import shlex
import signal
import subprocess
import time

import pytest
from results import write_json, write_log
from workspace import (
    BEST,
    FINAL,
    LATEST,
    PHANTOMS,
    SCRIPTS,
    TINY,
    edit_checkpoint,
    read_json,
    requires_nnunet_2_9,
    slender,
)

from nnunetv2_slender.cli.slurm import _minutes
from nnunetv2_slender.comparison.cv.schedule import Request, make_schedule
from nnunetv2_slender.comparison.runs import Dataset
from nnunetv2_slender.devices import cuda_gpus

TRAINERS = """
import os, time
from nnunetv2_slender.trainers import nnUNetTrainerCMR

class nnUNetTrainerSlow(nnUNetTrainerCMR):
    def on_epoch_start(self):
        self.logger.plot_progress_png = print
        if self.current_epoch == 1 and "STALL" in os.environ:
            self.print_to_log_file("Stalling")
            time.sleep(600)
        super().on_epoch_start()
"""
SLURM_TRAINERS = """
import os, time
from nnunetv2_slender.trainers import nnUNetTrainerCMR

class nnUNetTrainerSlow(nnUNetTrainerCMR):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        while self.current_epoch == 1 and not self.exit_training_flag:
            time.sleep(0.1)
"""


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def files_under(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_dry_run_lists_what_is_left_and_changes_nothing(phantoms, capsys):
    slender(f"plan 1 --name tiny {TINY}")
    splits = read_json(phantoms.preprocessed / PHANTOMS / "splits_final.json")
    run = phantoms.results / PHANTOMS / "nnUNetTrainerCMR__tiny__2d"
    write_json(run / "fold_0" / "validation" / "summary.json", {})
    (run / "fold_0" / "validation" / f"{splits[0]['val'][0]}.nii.gz").touch()
    for fold in (0, 1):
        write_json(run / f"fold_{fold}" / "checkpoint_final.pth", {})
    write_json(run / "fold_2" / "checkpoint_best.pth", {})
    before = files_under(phantoms.directory)
    capsys.readouterr()

    slender(
        "cv 1 2d -tr nnUNetTrainerCMR -tr nnUNetTrainer -tr nnUNetTrainerCRM"
        " -p tiny -device cpu --test --dry-run"
    )
    output = capsys.readouterr().out
    assert files_under(phantoms.directory) == before
    commands = re.findall(
        r"^nnUNetv2_train \S+ 2d (\d) -tr (\S+) -p tiny -device cpu --npz (\S+)$", output, re.M
    )
    assert len(commands) == 14
    ours = [(fold, option) for fold, trainer, option in commands if trainer == "nnUNetTrainerCMR"]
    assert ours == [("1", "--val"), ("2", "--c"), ("3", "--c"), ("4", "--c")]
    assert commands[0][1] == "nnUNetTrainerCRM"
    assert output.count("-f 0 1 2 3 4") == 3
    for words in (
        "Did you mean nnUNetTrainerCMR?",
        "nnUNetTrainer keeps its own schedule",
        "fold 2: to resume",
    ):
        assert words in output


def test_missing_splits_are_those_that_nnunet_would_draw(phantoms):
    for root in (phantoms.raw, phantoms.preprocessed):
        (root / PHANTOMS / "splits_final.json").unlink()
    schedule = make_schedule(Request("1", "2d", ["nnUNetTrainerCMR"]))
    phantoms.trainer(TINY, configuration="2d").do_split()
    assert schedule.splits == Dataset(PHANTOMS).splits()


def test_drawn_splits_keep_groups_together_and_others_are_remarked_on(phantoms):
    write_json(phantoms.raw / PHANTOMS / "groups.json", {"kidney_01": "twins", "kidney_03": "twins"})
    request = Request("1", "2d", ["nnUNetTrainerCMR"])
    assert "flatters every run: twins" in make_schedule(request).remarks[0]
    for root in (phantoms.raw, phantoms.preprocessed):
        (root / PHANTOMS / "splits_final.json").unlink()
    assert ["kidney_01", "kidney_03"] in [split["val"] for split in make_schedule(request).splits]


def test_a_fold_is_not_resumed_with_other_splits(phantoms):
    request = Request("1", "2d", ["A"])
    schedule = make_schedule(request)
    (job := schedule.jobs[0]).log.parent.mkdir(parents=True)
    job.before()
    in_run("fold_0/checkpoint_best.pth")(phantoms)
    assert make_schedule(request).jobs[0].state() == "interrupted"
    write_json(phantoms.preprocessed / PHANTOMS / "splits_final.json", schedule.splits[::-1])
    with pytest.raises(ValueError, match="trained with other splits"):
        make_schedule(request)


def test_test_predictions_are_replaced_only_if_they_are_ours_and_can_be_made_again(phantoms):
    def job(folds=(0, 1)):
        return make_schedule(Request("1", "2d", ["A"], folds=list(folds), test=True)).jobs[-1]

    run, image = job().run, next((phantoms.raw / PHANTOMS / "imagesTs").iterdir())
    for fold, split in enumerate(Dataset(PHANTOMS).splits()[:2]):
        for name in (
            "checkpoint_final.pth",
            "validation/summary.json",
            f"validation/{split['val'][0]}.nii.gz",
        ):
            in_run(f"fold_{fold}/{name}")(phantoms)
    mask, notes = run.test_directory / "kidney_05.nii.gz", run.test_directory / "postprocessed" / "notes.json"

    def predict():
        job().before()
        assert not mask.exists()
        mask.write_bytes(image.read_bytes())
        job().after()
        assert job().state() == "finished"

    predict()
    write_json(notes, {})
    write_json(run.fold(1).checkpoint, "other weights")
    predict()
    assert notes.exists()
    mask.unlink()
    assert job().state() == "interrupted"
    mask.write_bytes(b"the user's own")
    with pytest.raises(ValueError, match="did not make"):
        job()
    mask.unlink()
    predict()

    with pytest.raises(ValueError, match="with fold 1 too"):
        job(folds=[0])
    run.fold(0).checkpoint.unlink()
    assert job().state() == "finished"
    image.write_bytes(b"a new scan")
    with pytest.raises(ValueError, match="cannot be predicted without"):
        job()
    assert mask.exists()


def leak(space):
    write_json(
        space.preprocessed / PHANTOMS / "splits_final.json", [{"train": ["kidney_00"], "val": ["kidney_00"]}]
    )


def started_again(space):
    in_run("fold_0/checkpoint_final.pth")(space)
    fold = space.results / PHANTOMS / "A__nnUNetPlans__2d" / "fold_0"
    write_log(fold, range(2), ending="Training done.\nValidation complete")
    write_log(fold, range(1), day=2)


def in_run(name):
    return lambda space: write_json(space.results / PHANTOMS / "A__nnUNetPlans__2d" / name, {})


@pytest.mark.parametrize(
    ("options", "spoil", "message"),
    [
        ("3d", None, "Choose from: 2d, 3d_fullres"),
        ("2d -p quick", None, "no plans named quick. It has: nnUNetPlans"),
        ("2d -f 5", None, "no fold 5"),
        ("2d -tr B,C", None, "its own -tr"),
        ("2d --partition gpu", None, "--partition is for --slurm"),
        ("2d --slurm --gpus 2", None, "does not go with"),
        ("2d --label liver", None, "no label 'liver'"),
        ("2d --reference B", None, "'B' is not among"),
        ("2d", leak, "both trains and validates on kidney_00"),
        ("2d", lambda space: space.edit("nnUNetPlans", plans_name="other"), "results would mix"),
        ("2d", in_run("fold_0/validation/summary.json"), "trained with other splits"),
        ("2d", started_again, "a finished training, and an unfinished later one"),
        ("2d --test", in_run("test/mine.nii.gz"), "slender cv did not make"),
    ],
)
def test_mistakes_are_refused_before_any_job(phantoms, options, spoil, message):
    if spoil:
        spoil(phantoms)
    with pytest.raises(SystemExit, match=message):
        slender(f"cv 1 {options} -tr A -device cpu")
    assert not Dataset(PHANTOMS).workings.exists()


def test_times_are_read_as_sbatch_reads_them():
    forms = {"90": 90, "10:30": 11, "12:00:00": 720, "2-0": 2880, "1-2:30": 1590, "1-00:00:01": 1441}
    assert {text: _minutes(text) for text in forms} == forms


@pytest.mark.slow
def test_killed_in_training_it_resumes_and_a_failure_stops_no_other_job(phantoms):
    (phantoms.directory / "own").mkdir()
    (phantoms.directory / "own" / "slow.py").write_text(TRAINERS)
    own = {"nnUNet_extTrainer": str(phantoms.directory / "own")}
    slender(f"plan 1 --name tiny {TINY}")
    run = phantoms.results / PHANTOMS / "nnUNetTrainerSlow__tiny__2d"
    command = "slender cv 1 2d -tr nnUNetTrainerSlow -p tiny -f 0 1 -device cpu --test --json board.json"

    def logs(fold):
        return "".join(path.read_text() for path in sorted(run.glob(f"fold_{fold}/training_log*")))

    arguments = [SCRIPTS / "slender", *shlex.split(command)[1:]]
    environment = phantoms.environment(STALL="1", **own)
    with subprocess.Popen(
        arguments, cwd=phantoms.directory, env=environment, start_new_session=True
    ) as first:
        try:
            wait_for(lambda: "Stalling" in logs(0) or first.poll() is not None)
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    # As if the kill had come while this was being written.
    (run / "fold_0" / LATEST).write_bytes((run / "fold_0" / BEST).read_bytes()[:999])

    output = phantoms.run(f"{command} -tr nnUNetTrainerMissing", status=1, **own)
    assert "nnUNetTrainerSlow fold 0: resumed" in output
    assert re.findall(r": Epoch (\d)", logs(0)) == re.findall(r": Epoch (\d)", logs(1)) == ["0", "1"]
    [log] = re.findall(r"nnUNetTrainerMissing fold 1: FAILED. Its log is (.*)", output)
    assert "Could not find requested nnunet trainer" in (phantoms.directory / log).read_text()
    assert "nnUNetTrainerMissing test: not run" in output
    assert "fold 0: finished. WARNING: The model is undertrained: it got 4 steps" in output
    assert output.index("cross-validation") < output.index("test set")

    [tested] = read_json(phantoms.directory / "board.json")["runs"]
    assert (list(tested["cases"]), tested["folds"], tested["epochs"]) == (["kidney_05"], ["0", "1"], 2)
    assert "undertrained: 4 steps in fold 0" in tested["remarks"]
    assert tested["pooled"]["kidney"]["auc_roc"] is not None
    network = phantoms.trainer(TINY, configuration="2d").network
    assert tested["parameters"] == sum(parameter.numel() for parameter in network.parameters())

    slender("leaderboard 1 --json {}", phantoms.directory / "board.json")
    [validated] = read_json(phantoms.directory / "board.json")["runs"]
    for fold in (0, 1):
        [case] = read_json(run / f"fold_{fold}" / "validation" / "summary.json")["metric_per_case"]
        ours = validated["cases"][re.search(r"kidney_\d+", case["reference_file"])[0]]
        assert [own["dice"] for own in ours.values()] == pytest.approx(
            [own["Dice"] for own in case["metrics"].values()]
        )

    before = files_under(run)
    assert "Jobs: 0 to run, 3 finished" in phantoms.run(command, **own)
    assert files_under(run) == before

    with edit_checkpoint(run / "fold_1" / FINAL) as checkpoint:
        next(iter(checkpoint["network_weights"].values())).add_(1)
    assert "test: to start" in phantoms.run(f"{command} --dry-run", **own)
    with pytest.raises(SystemExit, match="trained again since its test predictions"):
        slender("leaderboard 1 --test")


@pytest.mark.slow
@pytest.mark.skipif(not cuda_gpus(), reason="needs a CUDA GPU")
def test_every_gpu_gets_a_fold(phantoms):
    slender(f"plan 1 --name tiny {TINY}")
    output = phantoms.run("slender cv 1 2d -tr nnUNetTrainerCMR -p tiny --test", nnUNet_compile="false")
    assert len(set(re.findall(r"started on GPU (\S+)", output))) == min(5, cuda_gpus())


@pytest.mark.slow
@requires_nnunet_2_9
@pytest.mark.skipif("SLENDER_SLURM" not in os.environ, reason="SLENDER_SLURM names no partition to submit to")
def test_on_slurm_a_job_is_requeued_at_its_time_limit(phantoms):
    """It takes a few minutes, most of them waiting."""
    variables = phantoms.add_trainers(SLURM_TRAINERS)
    slender(f"plan 1 --name tiny {TINY} --epochs 3")
    output = phantoms.run(
        "slender cv 1 2d -tr nnUNetTrainerSlow -tr nnUNetTrainerMissing -p tiny -f 0 --test --json board.json"
        f" --slurm --partition {os.environ['SLENDER_SLURM']} --gpus 0 --cpus 1 --memory 4G --time 3",
        status=1,
        nnUNet_n_proc_DA="12",
        **variables,
    )
    assert "nnUNetTrainerMissing fold 0: FAILED" in output
    assert "nnUNetTrainerMissing test: not run" in output
    log = (Dataset(PHANTOMS).workings / "logs" / "nnUNetTrainerSlow__tiny__2d__fold_0.log").read_text()
    assert log.count("$ nnUNet_n_proc_DA=1 nnUNet_def_n_proc=1 nnUNetv2_train") == 2
    assert "termination signal received" in log
    assert "Traceback" not in log
    assert re.findall(r": Epoch (\d)", log) == ["0", "1", "2"]
    assert json.loads((phantoms.directory / "board.json").read_text())["cases"] == ["kidney_05"]
