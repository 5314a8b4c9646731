"""Each way of installing, into a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import nnunetv2
import numpy as np
import pytest
from workspace import TINY, slender

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
FIND = "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find"


class Environment:
    """It borrows this environment's dependencies, but none of its start-up hooks."""

    def __init__(self, folder):
        venv.create(folder)
        self.directory = folder
        self.python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        self.site = Path(self.run("-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "slender" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "zz_borrowed.pth").write_text(f"{borrowed}\n")

    def run(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if name.lower() != "nnunet_exttrainer"}
        command = [self.python, *arguments]
        done = subprocess.run(
            command, cwd=self.directory, env=inherited | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *what):
        self.run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", *what)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "a new environment")


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for folder in ("nnunetv2_slender", "startup"):
        shutil.copytree(CHECKOUT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / file, copy)
    return copy


def as_wheel(source):
    # By way of an sdist, so that both are known to be complete.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    return shutil.move(next(source.glob("dist/*.whl")), source.parent)


def as_git_url(source):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def test_an_install_from_git_trains_and_predicts(environment, source, phantoms):
    environment.install(as_git_url(source))
    source.rename(source.with_name("gone"))
    environment.run("-m", "nnunetv2_slender", *f"plan 1 --name tiny {TINY}".split())
    output = phantoms.run(
        "nnUNetv2_train 1 3d_fullres 0 -tr nnUNetTrainerCMR -p tiny -device cpu", environment.python
    )
    assert f"Using trainer 'nnUNetTrainerCMR' from: {environment.site}" in output
    assert "Epoch 1" in output
    assert phantoms.predict("nnUNetTrainerCMR", "3d_fullres", environment.python).shape == (32, 32, 32)


def test_an_exported_model_predicts_the_same_in_a_fresh_install_of_the_wheel(environment, source, phantoms):
    slender(f"plan 1 --name tiny {TINY}")
    model = "-tr nnUNetTrainerBoT -p tiny"
    phantoms.call(f"nnUNetv2_train 1 3d_fullres 0 {model} -device cpu")
    phantoms.call(f"nnUNetv2_export_model_to_zip -d 1 -c 3d_fullres -f 0 {model} -o model.zip")
    expected = phantoms.predict("nnUNetTrainerBoT", "3d_fullres")
    assert len(np.unique(expected)) > 1

    environment.install(as_wheel(source))
    for folder in (source, phantoms.preprocessed, phantoms.results, phantoms.directory / "predictions"):
        folder.rename(folder.with_suffix(".gone"))
    phantoms.run("nnUNetv2_install_pretrained_model_from_zip model.zip", environment.python)
    assert np.array_equal(phantoms.predict("nnUNetTrainerBoT", "3d_fullres", environment.python), expected)


def test_editable_beside_an_editable_nnunet_and_the_users_own_trainers(environment, source, tmp_path):
    nnunet = tmp_path / "nnUNet"
    shutil.copytree(Path(nnunetv2.__file__).parent, nnunet / "nnunetv2")
    (nnunet / "pyproject.toml").write_text(
        f'[project]\nname = "nnunetv2"\nversion = "{version("nnunetv2")}"\n'
    )
    (environment.directory / "borrowed" / "nnunetv2").unlink()
    environment.install("-e", nnunet)
    own = tmp_path / "own"
    own.mkdir()
    (own / "mine.py").write_text(
        "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer\n"
        "class nnUNetTrainerMine(nnUNetTrainer): pass\n"
    )
    before = set(environment.site.iterdir())
    modules_before = environment.run("-c", "import sys; print(*sys.modules)").split()

    environment.install("-e", source)
    modules = environment.run("-c", "import sys; print(*sys.modules)").split()
    assert {name for name in set(modules) - set(modules_before) if "editable" not in name} == {
        "_nnunetv2_slender_hook"
    }
    code = f"""{FIND}
import inspect, pickle
ours = find("nnUNetTrainerCMR")
assert pickle.loads(pickle.dumps(ours)) is ours
mine = find("nnUNetTrainerMine")
print(inspect.getfile(ours), inspect.getfile(find("nnUNetTrainer")), mine.__module__, sep="\\n")
"""
    *_, ours, stock, mine = environment.run("-c", code, nnUNet_extTrainer=str(own)).splitlines()
    assert Path(ours).is_relative_to(source)
    assert Path(stock).is_relative_to(nnunet)
    assert mine == "mine"

    environment.run("-m", "pip", "uninstall", "-y", "nnunetv2_slender")
    assert set(environment.site.iterdir()) == before
    code = f"{FIND}; import os; print(find('nnUNetTrainer').__name__, os.environ.get('nnUNet_extTrainer'))"
    assert environment.run("-c", code).split() == ["nnUNetTrainer", "None"]


def test_child_processes_do_not_repeat_the_folder():
    code = "import os; print(os.environ['nnUNet_extTrainer'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("slender_hook") == 1
