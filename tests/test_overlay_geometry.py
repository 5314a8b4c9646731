"""The calibration, the pairs, the first pose and the rasteriser, each against plain geometry."""

import json

import cv2
import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.guidance import pnp
from nnunetv2_slender.guidance.calibration import read_camera
from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.canvas import Canvas
from nnunetv2_slender.guidance.meshes.model import Model, Surface
from nnunetv2_slender.guidance.pairs import Pairs, read_pairs
from nnunetv2_slender.guidance.raster import rasterise
from nnunetv2_slender.guidance.registration import register

MATRIX = np.array([[450.0, 0, 322], [0, 455, 178], [0, 0, 1]])
DISTORTION = np.array([-0.25, 0.08, 0.001, -0.002, 0])
CAMERA = Camera(MATRIX, DISTORTION, (640, 360))
SPHERE = trimesh.creation.icosphere(3, radius=35)
CENTRE = np.array([200.0, -150, 900])
SEEDS = st.integers(0, 2**32)


def ball(scale=1):
    return Model([Surface("ball", scale * (SPHERE.vertices + CENTRE), SPHERE.faces, (0, 0, 0), False)], "mm")


def view(rng, distance=110):
    rotation = Rotation.random(random_state=rng).as_matrix()
    return Pose(rotation, [0, 0, distance] - rotation @ CENTRE)


def clicked(pose, places, rng, noise=1):
    """Pairs at the places (x, y) of the ball's near side."""
    seen = np.column_stack([places, -np.sqrt(35**2 - np.sum(np.square(places), axis=1))]) + pose.apply(CENTRE)
    pixels = cv2.projectPoints(seen, np.zeros(3), np.zeros(3), MATRIX, DISTORTION)[0][:, 0]
    return Pairs(pose.undo(seen), pixels + rng.normal(0, noise, pixels.shape), list(range(2, len(seen) + 2)))


SPREAD = np.array([(-28, 5), (27, -8), (3, 29), (-2, -27), (0, 2), (17, 19), (-15, -12), (-19, 21)])


@settings(max_examples=8)
@given(SEEDS, st.sampled_from([1e-3, 1, 1e3]))
def test_the_pose_is_found_from_any_side_in_any_unit(seed, scale):
    rng = np.random.default_rng(seed)
    pairs = clicked(true := view(rng), SPREAD[:5], rng, noise=0)
    pairs.points[:] *= scale
    fix, _, notes = register(ball(scale), CAMERA, pairs, 3.5 * scale)
    assert np.allclose(fix.pose.apply(pairs.points) / scale, true.apply(pairs.points / scale), atol=0.01)
    assert notes == ["Among 5 pairs a wrong one can go unnoticed. Eight are safer."]


@settings(max_examples=8)
@given(SEEDS, st.booleans())
def test_a_stray_click_or_two_swapped_ones_are_named_and_left_out(seed, swap):
    rng = np.random.default_rng(seed)
    pairs = clicked(true := view(rng), SPREAD, rng)
    wrong = sorted(rng.choice(8, 1 + swap, replace=False))
    pairs.pixels[wrong] = pairs.pixels[wrong[::-1]] if swap else pairs.pixels[wrong] + [30, -20]
    fix, _, notes = register(ball(), CAMERA, pairs, 3.5)
    assert [note.partition(",")[0] for note in notes] == [
        f"Left out pair {i + 1} (line {i + 2})" for i in wrong
    ]
    assert fix.pose.distance(true, ball().probes) < 3


@given(SEEDS, st.floats(3, 24))
def test_any_four_clicks_are_refused_or_place_the_model_near_the_truth(seed, reach):
    rng = np.random.default_rng(seed)
    pairs = clicked(true := view(rng), rng.uniform(-reach, reach, (4, 2)), rng)
    try:
        fix, *_ = register(ball(), CAMERA, pairs, 3.5)
    except SlenderError:
        return
    assert fix.pose.distance(true, ball().probes) < 2 * 3.5


def test_the_uncertainty_is_the_scatter_of_many_tries():
    rng = np.random.default_rng(0)
    true, probes = view(rng), ball().probes
    tries = [clicked(true, SPREAD, rng) for _ in range(300)]
    errors = [pnp.refined(CAMERA, true, each.points, each.pixels).distance(true, probes) for each in tries]
    expected = pnp.uncertainty(CAMERA, true, tries[0].points, probes)
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(expected, rel=0.1)


def test_a_flat_far_patch_that_fits_two_poses_is_refused():
    rng = np.random.default_rng(0)
    pairs = clicked(view(rng, distance=400), [(8, 10), (8, -10), (26, 10), (26, -10)], rng, noise=0)
    with pytest.raises(SlenderError, match="ambiguous"):
        register(ball(), CAMERA, pairs, 28)


@pytest.mark.parametrize(
    ("places", "change", "message"),
    [
        (SPREAD[:3], None, "4 or more different pairs, and there are 3"),
        (SPREAD[[0, 1, 2, 2]], None, "there are 3"),
        ([(x, 0) for x in (-3, -1, 1, 3)], None, "on the model are collinear"),
        ([(x, 0) for x in (-30, -10, 10, 30)], None, "in the frame are collinear"),
        (SPREAD[:4] / 6, None, "fixes the model only to"),
        (SPREAD, lambda points, pixels: (points * [-1, -1, 1], pixels), "RAS"),
        (SPREAD, lambda points, pixels: (points / 1000, pixels), "in its unit"),
        (
            SPREAD,
            lambda points, pixels: (points, pixels + np.array([0, 80])),
            r"Outside the frame.*pair 3 \(line 4",
        ),
        (SPREAD, lambda points, pixels: (points, pixels[[3, 0, 6, 7, 1, 2, 5, 4]]), "fit no pose"),
        (SPREAD[[0, 1, 2, 3, 5]], lambda points, pixels: (points, [640, 0] + pixels * [-1, 1]), "far side"),
    ],
)
def test_pairs_that_fix_no_pose_are_refused_with_the_reason(places, change, message):
    rng = np.random.default_rng(0)
    pairs = clicked(view(rng), places, rng, noise=0.2)
    if change:
        pairs = Pairs(*change(pairs.points, pairs.pixels), pairs.lines)
    with pytest.raises(SlenderError, match=message):
        register(ball(), CAMERA, pairs, 3.5)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 3  40 50\n6\t7 8 9 10",
        "# typed\n\n1.5, -2, 3, 40, 50\n6, 7, 8, 9, 10\n6, 7, 8, 9, 10\n",
        "\ufeffMy pairs;;\r\nName;U (px);V (px);X;Y;Z;Remark\r\n"
        "pole;40;50;1,5;-2;3\r\nhilum;9;10;6;7;8;unsure\r\n",
    ],
)
def test_pairs_as_people_type_and_save_them(tmp_path, text):
    (path := tmp_path / "pairs.csv").write_bytes(text.encode())
    pairs = read_pairs(path)
    assert (pairs.points.tolist(), pairs.pixels.tolist()) == ([[1.5, -2, 3], [6, 7, 8]], [[40, 50], [9, 10]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4,5\n1,2,3,4", "line 2 has 4 values"),
        ("1,5,2,3,4,5", "line 1 has 6 values"),
        ("x,y,z,u,v\n1,2,nan,4,5", "line 2, column z"),
        ("x,y,z,u,v,x\n1,2,3,4,5,6", "more than one column named x"),
        ("x,y,z,u,v,frame\n1,2,3,4,5,0\n1,2,3,4,5,1", "of one frame"),
        ("1,2,3,4,5\n" * 51, "limit of 50"),
    ],
)
def test_a_faulty_pairs_file_is_refused_by_line(tmp_path, text, message):
    (path := tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(SlenderError, match=message):
        read_pairs(path)


@pytest.mark.parametrize("ending", ["yml", "xml", "json"])
def test_opencvs_files_are_read_and_scaled_about_pixel_centres(tmp_path, ending):
    storage = cv2.FileStorage(str(path := tmp_path / f"camera.{ending}"), cv2.FILE_STORAGE_WRITE)
    entries = {
        "image_width": 640,
        "image_height": 360,
        "cameraMatrix": MATRIX,
        "dist_coeffs": DISTORTION[None],
    }
    for name, value in entries.items():
        storage.write(name, value)
    storage.release()
    camera, notes = read_camera(path, (1280, 720))
    assert camera.matrix.tolist() == [[900, 0, 644.5], [0, 910, 356.5], [0, 0, 1]]
    assert (camera.distortion.tolist(), len(notes)) == (DISTORTION.tolist(), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": MATRIX.T.tolist()}, "not of the form"),
        ({"K": (MATRIX * [[2], [2], [1]]).tolist()}, "far from the middle"),
        ({"D": []}, "no numbers under any of the names distortion_coefficients"),
        ({"D": [0, 0, 0]}, "3 distortion coefficients"),
        ({"D": [0, "a", 0, 0]}, "not finite numbers"),
        ({"fisheye_model": 1}, "fisheye"),
        ({"distortion_model": "equidistant"}, "fisheye"),
        ({"image_size": [640, 480]}, "Calibrate the camera as it recorded"),
        ("\0 not a calibration", "Cannot read"),
        ('{"K": 1,\n"D": oops}', "line 2: Unrecognized value"),
        ("", "Cannot read"),
    ],
)
def test_a_calibration_that_would_misplace_the_model_is_refused(tmp_path, change, message):
    entries = {"K": MATRIX.tolist(), "D": DISTORTION.tolist()}
    (path := tmp_path / "camera.json").write_text(
        change if isinstance(change, str) else json.dumps(entries | change)
    )
    with pytest.raises(SlenderError, match=message):
        read_camera(path, (640, 360))


@given(SEEDS)
def test_the_rasteriser_agrees_with_testing_every_pixel(seed):
    rng = np.random.default_rng(seed)
    vertices = rng.uniform([[-10], [-10], [1], [0]], [[30], [40], [2], [1]], (4, 12)).astype(np.float32)
    faces = np.arange(12).reshape(4, 3)
    pixels = np.vstack([np.indices((20, 30)).reshape(2, -1), np.ones(600)])
    expected = np.zeros((2, 600))
    for face in faces:
        weights = np.linalg.solve(np.vstack([vertices[:2, face], np.ones(3)]), pixels)
        values = vertices[2:, face] @ weights
        expected = np.where((weights >= 0).all(axis=0) & (values[0] > expected[0]), values, expected)
    assert np.allclose(rasterise(vertices, faces, (30, 20)).reshape(2, -1), expected, atol=1e-3)


@pytest.mark.parametrize("k1", [-0.25, -0.6, 0.3])
def test_a_ball_is_drawn_at_its_depth_through_any_lens_and_only_before_the_camera(k1):
    camera = Camera(MATRIX, np.array([k1, 0, 0, 0]), (640, 360))
    canvas, middle = Canvas(camera), np.array([45, 10, 160])
    near_side = SPHERE.vertices[SPHERE.vertices @ middle < -0.7 * 35 * np.linalg.norm(middle)] + middle
    columns, rows = cv2.projectPoints(near_side, np.zeros(3), np.zeros(3), MATRIX, camera.distortion)[0][
        :, 0
    ].T
    nearness = canvas.nearness(ball(), Pose(np.eye(3), middle - CENTRE))
    assert 1 / nearness[rows.round().astype(int), columns.round().astype(int)] == pytest.approx(
        near_side[:, 2], abs=0.4
    )
    assert not canvas.nearness(ball(), Pose(np.eye(3), -middle - CENTRE)).any()
    assert not canvas.nearness(ball(), Pose(np.eye(3), [400, 0, 160] - CENTRE)).any()


@pytest.mark.parametrize("value", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!"])
def test_a_spreadsheets_error_value_is_no_comment(tmp_path, value):
    (path := tmp_path / "pairs.csv").write_text(f"# Mind this!\n{value},2,3,4,5\n")
    with pytest.raises(SlenderError, match=r"line 2, column x: .* is not a number"):
        read_pairs(path)
