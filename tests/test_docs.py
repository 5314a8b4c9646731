"""The manual's examples run, and what it names exists."""

import re
from pathlib import Path

import pytest
import SimpleITK as sitk
from networks import TRAINERS
from workspace import TINY, slender

import nnunetv2_slender
from nnunetv2_slender.datasets.phantom import kidney_phantom

DOCS = Path(__file__).parents[1] / "docs"


def text(page):
    return (DOCS / page).read_text(encoding="utf-8")


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def test_the_papers_page_names_every_trainer_and_only_code_that_exists():
    page = text("papers.md")
    assert set(re.findall(r"nnUNetTrainer(\w+)", page)) == set(TRAINERS)
    places = re.findall(r"`(\w+)` in `(\S+\.py)`", page)
    assert len(places) > 15
    for name, path in places:
        source = Path(nnunetv2_slender.__path__[0], path).read_text(encoding="utf-8")
        assert re.search(rf"^(class|def) {name}\b", source, re.MULTILINE), name


def test_the_python_example_runs():
    [example] = examples("python.md", "python")
    exec(example, names := {})
    assert names["probabilities"].shape == names["target"].shape


@pytest.mark.slow
def test_example_that_wraps_the_loss_trains_with_beta_and_logs_the_terms(phantoms):
    _, example = examples("training.md", "python")
    slender(f"plan 1 --name tiny {TINY} --patch-size 16 16 --skeleton-weight 1")
    train = "nnUNetv2_train 1 2d 0 -tr nnUNetTrainerCMR_LogitPenalty -p tiny -device cpu"
    output = phantoms.call(train, **phantoms.add_trainers(example))
    terms = re.findall(r"Loss terms: dice (\S+), ce (\S+), contour (\S+), skeleton (\S+), beta (\S+)", output)
    dice, ce, contour, skeleton, beta = map(float, terms[-1])
    assert beta == 0.15
    penalty = float(re.findall(r"train_loss (\S+)", output)[-1]) - (
        dice + 0.8 * ce + beta * contour + skeleton
    )
    assert 0.001 < penalty < 0.1


def test_the_users_own_trainer_is_found_and_trains(phantoms, monkeypatch):
    example, _ = examples("training.md", "python")
    for variable, value in phantoms.add_trainers(example).items():
        monkeypatch.setenv(variable, value)
    trainer = phantoms.trainer(f"{TINY} --patch-size 16 16", "nnUNetTrainerMine", "2d")
    assert (trainer.network.encoder.cfeb, trainer.initial_lr) == (None, 0.002)
    assert trainer.train_step(next(trainer.get_dataloaders()[0]))["contour"] > 0


@pytest.mark.slow
def test_the_kipa22_commands_plan_45_trainings_with_the_papers_weights(workspace):
    for number in range(5):
        case = kidney_phantom(number, size=24)
        for kind, image in (("image", case.image), ("label", case.label)):
            folder = workspace.directory / "KiPA22" / "train" / kind
            folder.mkdir(parents=True, exist_ok=True)
            volume = sitk.GetImageFromArray(image.pixels[..., 0].astype("uint16"))
            volume.SetSpacing([0.63] * 3)
            sitk.WriteImage(volume, folder / f"{number}.nii.gz")

    _, convert, preprocess, plan, *cv, _ = examples("papers.md", "sh")[0].replace("\\\n", "").splitlines()
    assert "vein" in workspace.call(convert)
    workspace.call(f"{preprocess} -np 1 1 -npfp 1", nnUNet_n_proc_DA="1")
    assert "vein 0.28, kidney 0.2, artery 0.28, tumour 0.24" in workspace.call(plan)
    jobs = "".join(workspace.call(f"{command} --dry-run") for command in cv)
    assert jobs.count("nnUNetv2_train") == 45
    assert "No trainer" not in jobs
