import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("architectures", "nnunetv2 nnunetv2_slender.losses nnunetv2_slender.metrics monai torchvision"),
        ("losses", "nnunetv2 nnunetv2_slender.architectures nnunetv2_slender.metrics"),
        ("metrics", "nnunetv2 torch"),
        ("planning.plans", "torch"),
        ("datasets.published", "nnunetv2 torch"),
        ("prediction.outputs", "nnunetv2 torch"),
        ("checking.survey", "torch"),
        ("comparison.report.page", "nnunetv2 torch"),
        ("comparison.cv.schedule", "torch"),
        ("postprocessing.stored", "nnunetv2 torch"),
        ("guidance.overlay", "nnunetv2 torch"),
        ("cli", "nnunetv2 torch numpy pydantic rich"),
    ],
)
def test_imports_point_one_way(module, forbidden):
    code = f"import sys, nnunetv2_slender.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert f"nnunetv2_slender.{module}" in loaded
    assert not set(loaded) & set(forbidden.split())
