import os
import shutil
from pathlib import Path

import nnunetv2.configuration
import pytest
import torch
from hypothesis import settings

# Other modules copy this when they are imported. Eight workers would take longer to start than any test.
nnunetv2.configuration.default_num_processes = 1

from files import save  # noqa: E402
from workspace import Workspace, prepare_phantoms, slender  # noqa: E402

# Results are compared closely, also on a CPU that would take bfloat16. test_fast_path.py tries that.
os.environ["SLENDER_CPU_PRECISION"] = "float32"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Each of two workers gets a half. If both begin with slow tests, neither idles at the end."""
    slow, quick = (
        [item for item in items if bool(item.get_closest_marker("slow")) == wanted]
        for wanted in (True, False)
    )
    split = max(0, len(items) // 2 - len(slow[::2]))
    items[:] = slow[::2] + quick[:split] + slow[1::2] + quick[split:]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Tests run side by side.


@pytest.fixture(autouse=True)
def disable_progress_plots(monkeypatch):
    """Plotting progress.png takes longer than a test's epoch. nnU-Net's export only needs it to exist."""
    monkeypatch.setattr(
        "nnunetv2.training.logging.nnunet_logger.MetaLogger.plot_progress_png",
        lambda _, directory: Path(directory, "progress.png").touch(),
    )


@pytest.fixture
def data():
    """The real, labelled images. docs/development.md lists them."""
    if not os.environ.get("SLENDER_DATA"):
        pytest.skip("SLENDER_DATA is not set")
    return Path(os.environ["SLENDER_DATA"])


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Empty nnU-Net folders, in force in this process too."""
    space = Workspace(tmp_path)
    for name, value in space.variables.items():
        monkeypatch.setenv(name, value)
    return space


@pytest.fixture(scope="session")
def preprocessed_once(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("phantoms"))
    prepare_phantoms(space)
    return space


@pytest.fixture
def phantoms(preprocessed_once, workspace):
    """A workspace whose dataset 1 is a few small kidney phantoms, planned and preprocessed by nnU-Net."""
    shutil.copytree(preprocessed_once.directory, workspace.directory, dirs_exist_ok=True)
    return workspace


@pytest.fixture
def convert(workspace, monkeypatch):
    """Saves files by their names, converts them, and gives the dataset's folder."""
    monkeypatch.chdir(workspace.directory)

    def run(image_files, label_files, options=""):
        for folder, files in (("images", image_files), ("labels", label_files)):
            for name, content in files.items():
                save(workspace.directory / folder / name, content)
        slender(f"convert pairs images labels --id 5 {options}")
        return workspace.raw / "Dataset005_Pairs"

    return run
