"""`slender leaderboard`, on made-up results whose right ranking is known."""

import csv
import json
import os
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import tifffile
import torch
from results import CASES, DATASET, Results, dice_after, label, probabilities, save, write_json, write_log
from workspace import slender

from nnunetv2_slender.comparison.leaderboard import Question, make_leaderboard
from nnunetv2_slender.comparison.run_predictions import comparable_runs
from nnunetv2_slender.comparison.runs import Dataset, Run
from nnunetv2_slender.comparison.scoring import cache
from nnunetv2_slender.workspace.parameter_count import count_parameters
from nnunetv2_slender.workspace.training_logs import read_training_log

UNEVEN = np.array([4, 8] * 5)


@pytest.fixture
def results(workspace):
    return Results(workspace)


@pytest.fixture
def board(workspace):
    """The JSON, with each run under its trainer's name."""

    def run(options=""):
        slender(f"leaderboard 7 --json {{}} {options}", path := workspace.directory / "board.json")
        content = json.loads(path.read_text(), parse_constant=pytest.fail)
        return (
            content
            | {run["trainer"]: run for run in content["runs"]}
            | {"notes": "\n".join(content["notes"])}
        )

    return run


def test_it_ranks_and_says_which_differences_are_real(results, board, capsys):
    results.add("nnUNetTrainer", UNEVEN + 6)
    results.add("Good", UNEVEN)
    results.add("AsGood", UNEVEN[::-1] + np.eye(10, dtype=int)[0])
    results.add("Poor", UNEVEN + 20)
    found = board()
    assert [run["trainer"] for run in found["runs"]] == ["Good", "AsGood", "nnUNetTrainer", "Poor"]
    assert found["reference"] == "nnUNetTrainer__nnUNetPlans__2d"
    assert found["Good"]["score"] == pytest.approx(dice_after(UNEVEN).mean())
    comparison = found["Good"]["against_reference"]
    assert comparison["difference"] == pytest.approx((dice_after(UNEVEN) - dice_after(UNEVEN + 6)).mean())
    assert 0 < comparison["interval"][0] < comparison["difference"] < comparison["interval"][1]
    assert (comparison["p"], comparison["corrected_p"], comparison["verdict"]) == (
        2 / 1024,
        6 / 1024,
        "better",
    )
    assert found["Poor"]["against_reference"]["verdict"] == "worse"
    verdict = "Good ranks first, but cannot be told apart from AsGood. It is better than nnUNetTrainer, Poor."
    assert verdict in capsys.readouterr().out

    found = board("--metric hd --reference Good -tr Poor -tr Good -tr AsGood")
    assert [(run["trainer"], run["score"]) for run in found["runs"]] == [
        ("Good", 6),
        ("AsGood", 6.1),
        ("Poor", 26),
    ]
    assert found["Poor"]["against_reference"]["verdict"] == "worse"
    assert found["AsGood"]["against_reference"]["verdict"] == "cannot be told apart"


def test_a_leader_that_the_data_picked_is_tested_as_one_of_all_pairs(results, board):
    for lost, trainer in enumerate("ABCD"):
        results.add(trainer, UNEVEN + lost)
    assert board()["D"]["against_reference"]["corrected_p"] == 6 * 2 / 1024
    assert board("--reference A")["D"]["against_reference"]["corrected_p"] == 3 * 2 / 1024


@pytest.mark.parametrize("metric", ["dice", "hd95", "betti0_error", "accuracy", "specificity"])
def test_a_false_speck_on_empty_cases_never_helps(results, board, metric):
    predicted = np.maximum(label(10), np.roll(label(), 5, axis=0)) * (np.arange(48) % 9 > 0)
    runs = {trainer: results.add(trainer, 0) for trainer in ("Clean", "Speckled")}
    for trainer, run in runs.items():
        for i, path in enumerate(sorted(run.rglob("*.png"), key=lambda path: path.name)):
            speck = np.eye(1, 32 * 48).reshape(32, 48) * (trainer == "Speckled")
            save(path, speck if i % 2 else predicted)
            save(results.raw / "labelsTr" / path.name, label() * (1 - i % 2))
    assert board(f"--metric {metric}")["Speckled"]["rank"] == 2


def test_a_rare_class_has_only_its_own_cases_as_evidence(results, board):
    for trainer, lost in (("A", 2), ("B", 9)):
        for path in results.add(trainer, lost).rglob("case_0[1-9].png"):
            save(path, label(lost) == 1)
            save(results.raw / "labelsTr" / path.name, label() == 1)
    found = board("--label vein")
    assert found["A"]["interval"] == found["B"]["against_reference"]["interval"] == [None, None]
    assert "at least 6 cases, and it has 1" in found["verdict"]


def test_what_cannot_be_ranked_is_named_and_stops_no_other_run(results, board):
    results.add("A", 2, npz=True)
    results.add("B", 4)
    (results.add("Damaged", 1) / "fold_0" / "validation" / "case_00.png").write_bytes(b"")
    (results.directory / "ensembles" / "ensemble___A___B").mkdir(parents=True)
    found = board("--metric auc_roc")
    assert found["verdict"] == "There is no AUC-ROC for B."
    for words in ("Damaged__nnUNetPlans__2d is not ranked. Cannot read", "ensemble___A___B", "B: AUCs need"):
        assert words in found["notes"]


def test_cv_ends_by_testing_against_the_baseline_that_it_was_given(results):
    results.add("nnUNetTrainerBaseline", 1, plans="older")
    asked = {Run(results.add(trainer, lost)) for trainer, lost in (("nnUNetTrainerBaseline", 9), ("A", 5))}
    results.add("Abandoned", 1, folds=[0])
    runs = comparable_runs(dataset := Dataset(DATASET), asked, test=False)
    found = make_leaderboard(dataset, runs, Question(), preferred=asked)
    assert (len(found.entries), len(found.cases)) == (3, 10)
    assert found.reference.name == "nnUNetTrainerBaseline nnUNetPlans"


def test_identical_runs_share_a_rank(results, board):
    results.add("A", UNEVEN)
    results.add("B", UNEVEN)
    found = board()
    assert (found["A"]["rank"], found["B"]["rank"], found["B"]["against_reference"]["p"]) == (1, 1, 1)


def test_cases_of_one_group_count_once(results, board):
    results.add("A", UNEVEN)
    results.add("B", UNEVEN + 9)
    assert board()["verdict"] == "A is better than B."
    write_json(results.raw / "groups.json", {case: i % 5 for i, case in enumerate(CASES)})
    assert re.search("cannot be told apart.* at least 6 groups", board()["verdict"])


def test_a_partial_run_is_marked_and_compared_on_the_shared_cases(results, board, capsys):
    hard = np.array([2, 2, 2, 30, 30] * 2)  # in folds 3 and 4
    results.add("Whole", hard)
    results.add("Part", hard + 2, folds=range(3))
    found = board()
    assert found["cases"] == sorted(case for cases in results.splits[:3] for case in cases)
    assert (found["Whole"]["rank"], found["Whole"]["score"]) == (1, pytest.approx(dice_after(2)))
    assert (found["Part"]["partial"], found["Whole"]["partial"]) == (True, False)
    assert re.search("Part .* partial: 3 of 5 folds", capsys.readouterr().out)
    assert "6 of 10 cases" in found["notes"]


def test_fold_all_and_cases_in_two_folds_are_left_out_and_named(results, board):
    run = results.add("A", 10)
    results.add("A", 0, folds=["all"])
    results.add("OnlyAll", 0, folds=["all"])
    save(run / "fold_3" / "validation" / "case_01.png", label())
    found = board()
    assert [(run["trainer"], run["score"]) for run in found["runs"]] == [("A", pytest.approx(dice_after(10)))]
    assert "case_01" not in found["cases"]
    for words in (
        "case_01 (folds 1 and 3)",
        "fold_all is left out",
        "Not ranked, for lack of a finished fold: OnlyAll",
    ):
        assert words in found["notes"]


@pytest.mark.parametrize("has_file", [True, False])
def test_different_splits_are_said_beside_the_figures(results, board, workspace, capsys, has_file):
    results.add("A", 4)
    results.add("B", 6, splits=[CASES[i : i + 2] for i in range(0, 10, 2)])
    if not has_file:
        shutil.rmtree(workspace.preprocessed)
    found = board()
    assert (found["A"]["remarks"], found["B"]["remarks"]) == ([], ["different splits"])
    assert re.search(rf"B \(different splits\) +{dice_after(6):.4f}", capsys.readouterr().out)


def test_what_earlier_or_unfinished_trainings_left_is_not_ranked(results, board):
    run = results.add("A", 4)
    complete = "This split has 9 training and 1 validation cases.\npredicting case_00\nValidation complete"
    write_log(run / "fold_0", range(3), ending=complete)  # so case_05 is from another split
    write_log(run / "fold_1", range(3), ending="Validation complete")
    write_log(run / "fold_1", range(1), day=2)
    write_log(run / "fold_2", range(3), ending="I am now creating a random (but seeded) 80:20 split!")
    for name in ("summary.json", "case_08.png"):
        (run / "fold_3" / "validation" / name).unlink()
    found = board()
    assert found["cases"] == ["case_00", "case_04", "case_09"]
    for words in ("case_05 (fold 0)", "fold_1 is left out", "fold_2 is left out"):
        assert words in found["notes"]


@pytest.mark.parametrize("earlier", [4, 30])
def test_probabilities_of_an_earlier_training_give_no_auc(results, board, earlier):
    results.add("A", earlier, npz=True)
    assert board()["A"]["pooled"]["vein"]["auc_roc"] > 0.5
    results.add("A", 12, folds=[0])
    found = board()
    assert found["A"]["pooled"]["vein"]["auc_roc"] is found["A"]["mean"]["vein"]["auc_roc"] is None
    assert "case_00, case_05 do not give the masks" in found["notes"]


def test_scores_are_cached_and_never_stale(results, board, monkeypatch):
    scored, score = [], cache.score_case
    monkeypatch.setattr(
        cache, "score_case", lambda files, protocol: scored.append(files.name) or score(files, protocol)
    )

    def rescored(options=""):
        scored.clear()
        return board(options), sorted(scored)

    validation = results.add("A", 4, npz=True) / "fold_0" / "validation"
    first, names = rescored()
    assert names == CASES
    assert rescored() == (first, [])

    before = (path := validation / "case_00.png").stat()
    save(path, label(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    found, names = rescored()
    assert (found["A"]["cases"]["case_00"]["vein"]["dice"], names) == (
        pytest.approx(dice_after(2)),
        ["case_00"],
    )

    save(results.raw / "labelsTr" / "case_01.png", label(4))
    np.savez_compressed(validation / "case_05.npz", probabilities=probabilities(label(4)[None], seed=1))
    next(results.directory.rglob("scores/*/validation/case_09.npz")).write_bytes(b"damaged")
    assert rescored()[1] == ["case_01", "case_05", "case_09"]

    for case in CASES:
        save(results.raw / "fovTr" / f"{case}.png", np.indices((32, 48))[1] > 20)
    assert rescored()[0]["A"]["score"] == 1
    write_json(results.raw / "dataset.json", {"labels": {"background": 0, "artery": 2, "vein": 1}})
    assert rescored()[1] == CASES
    assert rescored("--tolerance 5")[1] == CASES
    monkeypatch.setattr(cache, "_code", lambda: "a later release")
    assert rescored("--tolerance 5")[1] == CASES


def test_a_users_tiff_dataset_is_measured_with_its_sidecars(workspace, board):
    raw, run = workspace.raw / DATASET, workspace.results / DATASET / "A__nnUNetPlans__3d_fullres"
    write_json(raw / "dataset.json", {"labels": {"background": 0, "cell": 1}, "unit": "um"})
    write_json(run / "fold_0" / "validation" / "summary.json", {})
    volume = np.pad(np.ones((2, 3, 3), np.uint8), 5)
    for folder in (raw / "labelsTr", workspace.preprocessed / DATASET / "gt_segmentations"):
        folder.mkdir(parents=True)
        tifffile.imwrite(folder / "a.tif", volume)
    tifffile.imwrite(run / "fold_0" / "validation" / "a.tif", np.roll(volume, 2, 0))
    for depth in (5, 6):
        write_json(raw / "labelsTr" / "a.json", {"spacing": [depth, 1, 1]})
        found = board("--metric hd")
        assert (found["A"]["score"], found["unit"]) == (2 * depth, "um")


def test_test_predictions_are_ranked_with_test(results, board):
    save(results.raw / "labelsTs" / "new.png", label())
    save(results.add("A", 2) / "test" / "new.png", label(9))
    save(results.add("B", 4) / "test" / "new.png", label(1))
    results.add("C", 0)
    found = board("--test")
    assert [(run["trainer"], run["interval"]) for run in found["runs"]] == [
        ("B", [None] * 2),
        ("A", [None] * 2),
    ]
    assert "slender cv --test makes: C" in found["notes"]


def test_names_stay_text_in_csv_latex_and_markdown(workspace):
    results = Results(workspace, names=("=1+1", r"<script>_\x{%}|"))
    results.add("@A", 2)
    results.add("[B]&", 4)
    paths = [workspace.directory / "new" / name for name in ("a.csv", "a.tex", "a.md")]
    slender("leaderboard 7 --csv {} --latex {} --markdown {}", *paths)
    rows = list(csv.DictReader(paths[0].read_text().splitlines()))
    assert [(row["trainer"], row["label"]) for row in rows[:2]] == [
        ("'@A", "'=1+1"),
        ("'@A", r"<script>_\x{%}|"),
    ]
    assert (float(rows[0]["dice"]), rows[0]["auc_roc"]) == (pytest.approx(dice_after(2)), "")
    assert float(rows[2]["difference"]) == pytest.approx(dice_after(4) - dice_after(2))
    latex, markdown = paths[1].read_text(), paths[2].read_text()
    assert r"\textless{}script\textgreater{}\_\textbackslash{}x\{\%\}\textbar{}" in latex
    assert "\n{[}B{]}\\& & " in latex
    assert r"| &lt;script&gt;\_\\x{%}\| | @A |" in markdown
    assert "<script" not in latex + markdown


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("8", "no dataset 8"),
        ("7 -tr C", "No run has C. Choose from: A, B"),
        ("7 -tr A --reference B", "not among the ranked runs"),
        ("7 -tr A --label liver", "Choose from: artery, vein"),
        ("7 -tr A --metric auc_roc", "No run has a"),
        ("7 --test", "labelsTs"),
        ("7", r"share no labelled case(.|\n)*A__nnUNetPlans__2d: folds 0"),
    ],
)
def test_mistakes_are_named(results, command, message):
    results.add("A", 2, folds=[0])
    results.add("B", 2, folds=[1])
    with pytest.raises(SystemExit, match=message):
        slender(f"leaderboard {command}")


def test_a_resumed_training_is_read_as_one(tmp_path):
    write_log(tmp_path, range(9), day=2)  # given up
    write_log(tmp_path, range(4), day=9, ending="Epoch 4")
    write_log(tmp_path, range(2, 5), day=10)
    log = read_training_log(tmp_path)
    assert log.seconds == 2 * 9.5 + 3 * 10.5
    expected = {
        "training_loss": -0.3,
        "validation_loss": -0.4,
        "beta": 0.03,
        "seconds": 10.5,
        "pseudo_dice": 0.6,
    }
    assert log.epochs[3] == pytest.approx(expected)


@pytest.mark.parametrize("source", ["log", "debug.json"])
def test_run_with_too_few_steps_is_marked_undertrained(workspace, capsys, source):
    results = Results(workspace)
    for trainer, epoch_length in (("Short", 33), ("Long", 34)):
        fold = results.add(trainer, lost=2) / "fold_3"
        write_log(fold, range(3))
        if source == "log":
            [path] = fold.glob("training_log*")
            path.write_text(
                path.read_text().replace(": train_loss", f": Steps: {epoch_length} \n: train_loss")
            )
        write_json(
            fold / "debug.json", {"num_iterations_per_epoch": "1" if source == "log" else str(epoch_length)}
        )
    slender("leaderboard 7 --json {}", path := workspace.directory / "board.json")
    remarks = {run["trainer"]: run["remarks"] for run in json.loads(path.read_text())["runs"]}
    assert remarks == {"Short": ["undertrained: 99 steps in fold 3"], "Long": []}
    assert "Short (undertrained)" in capsys.readouterr().out


def test_parameters_are_counted_once_and_a_checkpoint_runs_no_code(tmp_path):
    shared = torch.nn.Conv2d(3, 5, 3)
    network = torch.nn.Sequential(shared, torch.nn.BatchNorm2d(5), shared)

    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = {"network_weights": network.state_dict(), "logging": [np.float32(1)], "other": Planted()}
    torch.save(content, path := tmp_path / "checkpoint.pth")
    assert count_parameters(path) == sum(parameter.numel() for parameter in network.parameters())
    assert not (tmp_path / "ran").exists()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("checkpoint/data.pkl", pickle.dumps([]))
    assert count_parameters(path) is None
