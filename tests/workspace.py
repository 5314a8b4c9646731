"""nnU-Net's three folders in a temporary place, and the real commands run against them."""

import contextlib
import io
import json
import multiprocessing
import os
import shlex
import subprocess
import sysconfig
from dataclasses import replace
from importlib.metadata import entry_points, version
from pathlib import Path

import pytest
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnunetv2_slender.cli import main
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.datasets.writer import write_dataset
from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file

SCRIPTS = Path(sysconfig.get_path("scripts"))
PHANTOMS = "Dataset001_Phantoms"
TINY = "--epochs 2 --iterations 2 --width 4 --batch-size 2 --mirroring off"

IS_NNUNET_2_8 = version("nnunetv2") == "2.8.1"
requires_nnunet_2_9 = pytest.mark.skipif(IS_NNUNET_2_8, reason="needs nnU-Net 2.9")
#: Of the checkpoints that the installed nnU-Net writes.
EXTENSION = ".pth" if IS_NNUNET_2_8 else ".safetensors"
FINAL, LATEST, BEST = (f"checkpoint_{kind}{EXTENSION}" for kind in ("final", "latest", "best"))

# Workers that start from a process with nnU-Net imported. Like spawned ones, they get their work pickled.
WORKERS = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
WORKERS.set_forkserver_preload(["nnunetv2.run.run_training"])


def slender(command, *paths):
    """Run `slender` in this process, with each {} replaced by a path."""
    remaining = iter(paths)
    main([str(next(remaining)) if word == "{}" else word for word in shlex.split(command)])


def read_json(path):
    return json.loads(path.read_text())


def verify(dataset):
    """What --verify_dataset_integrity runs."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(multiprocessing, "get_context", lambda _=None: WORKERS)
        verify_dataset_integrity(str(dataset), num_processes=1)
    assert "Warning" not in output.getvalue()


def start_trainer(fold=0, resume=False):
    """Build nnUNetTrainerCMR for the 2d plans named test, as nnUNetv2_train does."""
    trainer = get_trainer_from_args("1", "2d", fold, "nnUNetTrainerCMR", "test", resume, torch.device("cpu"))
    maybe_load_checkpoint(trainer, resume, False)
    return trainer


def weights_of(fold, checkpoint="final"):
    return load_checkpoint_file(str(fold / f"checkpoint_{checkpoint}{EXTENSION}"))["network_weights"]


@contextlib.contextmanager
def edit_checkpoint(path):
    """Yield a checkpoint's content, and write it back in the same format."""
    yield (checkpoint := load_checkpoint_file(str(path)))
    if path.suffix == ".pth":
        torch.save(checkpoint, path)
    else:
        from nnunetv2.utilities.checkpoints import save_checkpoint_file

        save_checkpoint_file(checkpoint, str(path))


class Workspace:
    def __init__(self, folder):
        self.directory = folder
        self.raw, self.preprocessed, self.results = (folder / n for n in ("raw", "preprocessed", "results"))
        self.variables = {
            "nnUNet_raw": str(self.raw),
            "nnUNet_preprocessed": str(self.preprocessed),
            "nnUNet_results": str(self.results),
            "nnUNet_def_n_proc": "1",
            "nnUNet_n_proc_DA": "0",
            # nnU-Net starts a thread for each CPU. Tests run side by side, so those would wait and spin.
            "PYTHON_CPU_COUNT": "1",
            "OMP_WAIT_POLICY": "PASSIVE",
        }

    def environment(self, **variables):
        # Each Python has to find the trainers by itself.
        inherited = {name: value for name, value in os.environ.items() if name.lower() != "nnunet_exttrainer"}
        return inherited | self.variables | variables

    def run(self, command, python=None, status=0, **variables):
        """Run an installed command, optionally under another environment's Python, and return its output."""
        program, *arguments = shlex.split(command)
        done = subprocess.run(
            [*([python] if python else []), SCRIPTS / program, *arguments],
            cwd=self.directory,
            env=self.environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def call(self, command, **variables):
        """The same in this process, which saves the seconds of importing nnU-Net again."""
        arguments = shlex.split(command)
        [script] = entry_points(group="console_scripts", name=arguments[0])
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
            patch.chdir(self.directory)
            patch.setattr("sys.argv", arguments)
            patch.setattr(multiprocessing, "get_context", lambda _=None: WORKERS)
            patch.setattr(multiprocessing, "cpu_count", lambda: 1)
            # nnU-Net draws 100 million intensities, however few the voxels are.
            draws = property(lambda _: 10**5, lambda *_: None)
            patch.setattr(
                DatasetFingerprintExtractor, "num_foreground_voxels_for_intensitystats", draws, False
            )
            for name, value in (self.variables | variables).items():
                patch.setenv(name, value)
            script.load()()
        return output.getvalue()

    def predict(self, trainer, configuration, python=None, plans="tiny"):
        """The test phantom's mask, from fold 0."""
        command = (
            f"nnUNetv2_predict -d 1 -c {configuration} -f 0 -tr {trainer} -p {plans} -device cpu"
            f" -npp 0 -nps 0 -i raw/{PHANTOMS}/imagesTs -o predictions"
        )
        self.run(command, python) if python else self.call(command)
        return sitk.GetArrayFromImage(sitk.ReadImage(self.directory / "predictions" / "kidney_05.nii.gz"))

    def model(self, trainer, configuration):
        return self.results / PHANTOMS / f"nnUNetTrainer{trainer}__tiny__{configuration}"

    def plans(self, name):
        return read_json(self.preprocessed / PHANTOMS / f"{name}.json")

    def edit(self, name, **changes):
        """Change top-level entries of a JSON file of the preprocessed phantoms, as a user's editor would."""
        (self.preprocessed / PHANTOMS / f"{name}.json").write_text(json.dumps(self.plans(name) | changes))

    def edit_settings(self, plans_name, dataset=PHANTOMS, **changes):
        plans = read_json(path := self.preprocessed / dataset / f"{plans_name}.json")
        path.write_text(json.dumps(plans | {"slender": plans["slender"] | changes}))

    def add_trainers(self, source):
        """Save a user's trainer module, and return the environment variables with which nnU-Net finds it."""
        (directory := self.directory / "custom_trainers").mkdir()
        (directory / "custom.py").write_text(source)
        return {"nnUNet_extTrainer": str(directory)}

    def trainer(self, options, name="nnUNetTrainerCMR", configuration="3d_fullres", fold=0, device="cpu"):
        """A trainer for the phantoms, found and built as nnUNetv2_train does it."""
        slender(f"plan 1 --name test {options}")
        trainer = get_trainer_from_args("1", configuration, fold, name, "test", device=torch.device(device))
        trainer.initialize()
        return trainer

    def untrained(self, options, name="nnUNetTrainerCMR", configuration="3d_fullres", fold=0):
        """The folder of a model whose fold has its first weights as its final ones."""
        trainer = self.trainer(options, name, configuration, fold)
        trainer.plot_network_architecture = lambda: None
        trainer.on_train_start()
        with torch.no_grad():  # or one class may win everywhere
            logits = trainer.network(next(trainer.dataloader_val)["data"])[0]
            trainer.network.decoder.seg_layers[-1].bias -= logits.transpose(0, 1).flatten(1).mean(dim=1)
        trainer.on_train_end()
        return Path(trainer.output_folder_base)


def prepare_phantoms(space):
    cases = (replace(kidney_phantom(seed, size=32), is_test=seed == 5) for seed in range(6))
    write_dataset(space.raw / PHANTOMS, cases, LABELS, ["CT"])
    space.call(
        "nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres 2d -np 1 1 -npfp 1",
        nnUNet_n_proc_DA="1",  # the planner fails on 0
    )
