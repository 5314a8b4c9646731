"""`slender mesh`, against shapes whose place and volume are known."""

import json
import struct
import sys

import numpy as np
import pytest
import tifffile
import trimesh
from filming import refusal, write_volume
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from workspace import slender

from nnunetv2_slender.colours import class_colours
from nnunetv2_slender.guidance.meshes import segmentation
from nnunetv2_slender.guidance.meshes.files import read_model
from nnunetv2_slender.guidance.meshes.resampling import for_drawing
from nnunetv2_slender.guidance.meshes.surface import mask_surface

OBLIQUE = Rotation.from_euler("xyz", [25, -40, 70], degrees=True).as_matrix()


def is_closed(mesh):
    return mesh.is_watertight and mesh.is_winding_consistent and mesh.volume > 0


def gltf_of(path):
    content = path.read_bytes()
    return json.loads(content[20 : 20 + struct.unpack_from("<I", content, 12)[0]])


@pytest.fixture
def case(tmp_path):
    """Three boxes, of which one touches the border, in a dataset's folder of labels."""
    voxels = np.zeros((12, 14, 16))
    voxels[:8, 2:12, 2:10], voxels[3:6, 4:8, 4:8], voxels[2:10, 5:8, 12:15] = 1, 2, 3
    write_volume(path := tmp_path / "labelsTr" / "case.nii.gz", voxels)
    describe(tmp_path, labels={"background": 0, "Kidney": 1, "tumor": 2, "renal artery": 3, "vein": 4})
    return path


def describe(folder, **description):
    (folder / "dataset.json").write_text(json.dumps(description))


@pytest.mark.parametrize(("ending", "mirror"), [("glb", 1), ("stl", -1), ("ply", 1)])
def test_a_ball_in_an_oblique_anisotropic_volume_keeps_its_place_and_volume(tmp_path, ending, mirror):
    shape, radius = (15, 36, 44), 10
    geometry = (0.6, 0.8, 2), (-120.5, 33, 870), OBLIQUE * [1, mirror, 1]
    image = write_volume(path := tmp_path / "ball.nii.gz", np.zeros(shape), *geometry)
    centre = image.TransformContinuousIndexToPhysicalPoint((20.3, 18.6, 7.2))
    places = np.array([image.TransformIndexToPhysicalPoint(index[::-1]) for index in np.ndindex(shape)])
    write_volume(path, np.linalg.norm(places - centre, axis=1).reshape(shape) < radius, *geometry)

    slender("mesh {} -o {}", path, target := tmp_path / f"ball.{ending}")
    mesh = trimesh.load_mesh(target)
    assert is_closed(mesh)
    assert np.linalg.norm(mesh.center_mass - centre) < 0.3
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.03)
    assert np.abs(np.linalg.norm(mesh.vertices - centre, axis=1) - radius).mean() < 0.3
    assert mesh.area == pytest.approx(4 * np.pi * radius**2, rel=0.05)  # Steps would add more.


@pytest.mark.parametrize("way", [(0, 0, 1), (0, 1, 1), (1, 1, 1), (1, -1, 1), (0.3, 0.6, 1)])
@pytest.mark.parametrize("trunk", [False, True])
def test_a_one_voxel_vessel_stays_whole_long_and_thick(tmp_path, way, trunk):
    line = (25 + np.arange(21)[:, None] * way).round().astype(int)
    voxels = np.zeros((50, 50, 50), bool)
    voxels[tuple(line.T)] = True
    voxels[18:26, 18:26, 18:26] |= trunk
    write_volume(path := tmp_path / "vessel.nii.gz", voxels)
    slender("mesh {} -o {}", path, target := tmp_path / "vessel.stl")
    mesh = trimesh.load_mesh(target)
    assert is_closed(mesh)
    assert (mesh.body_count, mesh.euler_number) == (1, 2)
    assert np.linalg.norm(mesh.vertices - line[-1, ::-1], axis=1).min() < 0.7
    # By the divergence theorem, the faces beyond a plane cast a shadow as large as the cut there.
    for x in (31, 35, 39):
        beyond = mesh.triangles_center[:, 0] > x
        assert 0.6 < (mesh.face_normals[beyond, 0] * mesh.area_faces[beyond]).sum() < 1.5


@given(st.integers(0, 2**32), st.floats(0.03, 0.95))
def test_any_mask_gives_a_closed_surface_with_its_pieces_and_cavities(seed, density):
    mask = np.random.default_rng(seed).random((7, 8, 9)) < density
    mask[3, 3, 3] = True
    mesh = trimesh.Trimesh(*mask_surface(mask))
    assert is_closed(mesh)
    pieces, cavities = ndimage.label(mask, np.ones((3, 3, 3)))[1], ndimage.label(~np.pad(mask, 1))[1] - 1
    assert mesh.body_count == pieces + cavities
    assert mesh.volume == pytest.approx(mask.sum(), rel=0.5)


def test_a_glb_has_names_colours_and_the_datasets_unit(case, tmp_path, capsys):
    describe(tmp_path, unit="um", labels={"background": 0, "Kidney": 1, "<b>": 2, "artery": 3, "vein": 4})
    slender("mesh {} -o {}", case, target := tmp_path / "new" / "case.glb")
    assert "has no vein" in capsys.readouterr().out
    gltf = gltf_of(target)
    assert [mesh["name"] for mesh in gltf["meshes"]] == ["Kidney", "<b>", "artery"]
    assert [material["alphaMode"] for material in gltf["materials"]] == ["BLEND", "OPAQUE", "OPAQUE"]
    red, green, blue, _ = gltf["materials"][2]["pbrMetallicRoughness"]["baseColorFactor"]
    assert red > 10 * max(green, blue)
    assert gltf["scenes"][0]["extras"] == {"space": "LPS", "unit": "um"}
    assert all(is_closed(mesh) for mesh in trimesh.load_scene(target).geometry.values())


@pytest.mark.parametrize("ending", ["glb", "stl", "ply"])
def test_every_format_reads_back_with_names_and_colours(case, tmp_path, ending):
    slender("mesh {} -o {}", case, tmp_path / f"my_case.{ending}")
    surfaces = read_model(sorted(tmp_path.glob(f"*.{ending}"))).surfaces
    surfaces.sort(key=lambda surface: -surface.volume)
    assert [surface.name.replace("_", " ") for surface in surfaces] == ["Kidney", "renal artery", "tumor"]
    assert [surface.is_translucent for surface in surfaces] == [True, False, False]
    assert [surface.volume for surface in surfaces] == pytest.approx([640 - 48, 72, 48], rel=0.15)
    expected = list(class_colours(["kidney", "artery", "tumour"]).values())
    assert np.allclose([surface.colour for surface in surfaces], expected, atol=4)


def test_overwriting_leaves_no_file_of_a_class_that_this_case_lacks(case, tmp_path):
    (tmp_path / "m_vein.stl").write_text("another case's")
    slender("mesh {} -o {} --overwrite", case, tmp_path / "m.stl")
    assert {path.stem for path in tmp_path.glob("*.stl")} == {"m_Kidney", "m_tumor", "m_renal_artery"}


def test_a_region_is_translucent_if_it_holds_another(case, tmp_path):
    describe(tmp_path, labels={"background": 0, "organ": [1, 2], "mass": 2, "ignore": 3})
    slender("mesh {} -o {}", case, target := tmp_path / "case.glb")
    organ, mass = sorted(read_model([target]).surfaces, key=lambda surface: -surface.volume)
    assert (organ.name, organ.is_translucent, mass.name, mass.is_translucent) == (
        "organ",
        True,
        "mass",
        False,
    )
    assert organ.volume == pytest.approx(640, rel=0.05)


def test_labels_choose_among_the_classes_and_a_side_changes_no_look(case, tmp_path):
    slender("mesh {} -o {} --labels a=1,kidney=2,b=3", case, whole := tmp_path / "whole.glb")
    slender("mesh {} -o {} --labels kidney_left=2", case, part := tmp_path / "part.glb")
    [left], [*_, kidney] = (read_model([path]).surfaces for path in (part, whole))
    assert (left.volume, left.colour, left.is_translucent) == (kidney.volume, kidney.colour, True)
    assert "has the values 1, 2, 3" in refusal("mesh {} -o {} --labels a=7", case, tmp_path / "none.glb")


def test_a_surface_is_named_by_its_node_or_its_whole_file_name(tmp_path):
    (scene := trimesh.Scene()).add_geometry(trimesh.creation.box(), "vein", "Mesh.001")
    for name in ("edited.glb", "kidney_10.stl"):
        scene.export(tmp_path / name)
    assert {read_model([path]).surfaces[0].name for path in tmp_path.iterdir()} == {"vein", "kidney_10"}


def test_names_never_leave_the_folder_or_share_a_file(case, tmp_path):
    slender("mesh {} -o {} --labels ../a=1,..?A=2,b=3", case, tmp_path / "out" / "m.stl")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "m_1__a.stl",
        "m_2__A.stl",
        "m_3_b.stl",
    ]


def test_a_stack_takes_its_spacing_from_its_sidecar_or_the_option(tmp_path):
    tifffile.imwrite(path := tmp_path / "stack.tif", np.full((5, 6, 7), 255, np.uint8))
    assert "--spacing Z Y X" in refusal("mesh {} -o {}", path, tmp_path / "a.ply")
    (tmp_path / "stack.json").write_text('{"spacing": [3, 2, 1]}')
    for option, extents in (("", [7, 12, 15]), ("--spacing 1 1 2", [14, 6, 5])):
        slender(f"mesh {{}} -o {{}} --no-smoothing --overwrite {option}", path, tmp_path / "a.ply")
        assert trimesh.load_mesh(tmp_path / "a.ply").extents.tolist() == extents


def test_a_soft_mask_needs_a_threshold(tmp_path):
    write_volume(path := tmp_path / "soft.nii.gz", np.arange(256).repeat(9).reshape(256, 3, 3))
    target = tmp_path / "soft.stl"
    for options in ("", "--labels kidney=255"):
        assert "--threshold" in refusal(f"mesh {{}} -o {{}} {options}", path, target)
    slender("mesh {} -o {} --threshold 245 --no-smoothing", path, target)
    assert trimesh.load_mesh(target).extents.tolist() == [3, 3, 10]


def test_a_fine_model_is_drawn_with_fewer_triangles_and_its_thin_vessel(tmp_path):
    voxels = np.linalg.norm(np.indices((100, 90, 90)).T - 44, axis=-1).T < 40
    voxels[80:, 44, 44] = True
    write_volume(path := tmp_path / "fine.nii.gz", voxels)
    slender("mesh {} -o {}", path, target := tmp_path / "fine.glb")
    fine = read_model([target])
    coarse = for_drawing(fine)
    assert len(coarse.faces) < len(fine.faces) / 3
    assert coarse.surfaces[0].volume == pytest.approx(fine.surfaces[0].volume, rel=0.01)
    mesh = trimesh.Trimesh(coarse.vertices, coarse.faces)
    assert mesh.area_faces[mesh.triangles_center[:, 2] > 89].sum() > 20


def test_refusals_write_and_replace_nothing(case, tmp_path, monkeypatch):
    write_volume(empty := tmp_path / "empty.nii.gz", np.zeros((4, 4, 4)))
    Image.fromarray(np.eye(8, dtype=np.uint8)).save(flat := tmp_path / "flat.png")
    (cut := tmp_path / "cut.nii.gz").write_bytes(case.read_bytes()[:90])
    (tmp_path / "m_tumor.stl").write_text("mine")
    before = set(tmp_path.iterdir())
    for source, target, message in [
        (empty, "m.glb", "only background"),
        (flat, "m.glb", "needs a volume"),
        (cut, "m.glb", "cut short"),
        (case.parent, "m.glb", "not a file"),
        (case, "m.obj", ".glb, .stl, .ply"),
        (case, "m.stl", "m_tumor.stl exists"),
    ]:
        assert message in refusal("mesh {} -o {}", source, tmp_path / target)
    monkeypatch.setattr(segmentation, "MAX_TRIANGLES", 1000)
    assert "past the limit of 1,000" in refusal("mesh {} -o {}", case, tmp_path / "m.glb")
    assert set(tmp_path.iterdir()) == before
    assert (tmp_path / "m_tumor.stl").read_text() == "mine"


def test_a_missing_extra_is_named(case, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("nnunetv2_slender.guidance")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "trimesh", None)
    assert "the extra [guidance]" in refusal("mesh {} -o {}", case, tmp_path / "m.glb")
