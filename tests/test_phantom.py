import numpy as np
import pytest
from scipy import ndimage

from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom


def test_a_seed_gives_one_phantom():
    assert np.array_equal(kidney_phantom(1).image.pixels, kidney_phantom(1).image.pixels)
    assert not np.array_equal(kidney_phantom(1).label.pixels, kidney_phantom(2).label.pixels)


@pytest.mark.parametrize("seed", range(5))
def test_it_has_kipa22s_classes_and_an_unbroken_artery_with_hairline_branches(seed):
    assert LABELS == {"background": 0, "vein": 1, "kidney": 2, "artery": 3, "tumour": 4}
    label = kidney_phantom(seed).label.pixels[..., 0]
    vein, kidney, artery, tumour = np.bincount(label.ravel())[1:]
    assert kidney > tumour > 100
    assert kidney / 10 > max(vein, artery)

    everywhere = np.ones((3, 3, 3), int)
    assert ndimage.label(label == 3, everywhere)[1] == 1
    for vessel in (label == 1, label == 3):
        # A voxel of a line one voxel wide has itself and two others around it.
        assert (ndimage.convolve(vessel.astype(int), everywhere)[vessel] == 3).sum() > 10
