"""`slender overlay` on rendered video, whose true poses are known."""

import itertools
import shutil

import cv2
import numpy as np
import pytest
import trimesh
from filming import NAMES, Film, frames_of, placed, rows_of
from scipy.spatial.transform import Rotation
from workspace import slender

from nnunetv2_slender.guidance.calibration import read_camera
from nnunetv2_slender.guidance.camera import Pose
from nnunetv2_slender.guidance.meshes.files import read_model
from nnunetv2_slender.guidance.meshes.segmentation import read_segmentation
from nnunetv2_slender.guidance.painter import Painter
from nnunetv2_slender.guidance.phantom.organ import Organ
from nnunetv2_slender.guidance.phantom.scene import Scene
from nnunetv2_slender.guidance.video import recording


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """At 360p, which is quicker and harder: a pixel is twice as large."""
    return Film(tmp_path_factory.mktemp("film"), frames=300)


@pytest.fixture
def unpainted(monkeypatch):
    """Painting takes half the time, and some tests read only the poses."""
    monkeypatch.setattr(Painter, "paint", lambda _, frame, pose: frame)


def edited(folder, frames, size=(640, 360)):
    with recording(path := folder / "edited.avi", size, 25) as record:
        for frame in frames:
            record(frame)
    return path


def mottled():
    """A texture as soft as tissue's, so that the tracker could take it for that."""
    return cv2.resize(np.random.default_rng(0).integers(95, 135, (90, 160, 3), np.uint8), (640, 360))


def first_frames(film, count):
    return list(itertools.islice(frames_of(film.video), count))


def pixel_of(film, frame, point):
    storage = cv2.FileStorage(str(film.camera), cv2.FILE_STORAGE_READ)
    lens = (storage.getNode(name).mat() for name in ("camera_matrix", "distortion_coefficients"))
    pixel = cv2.projectPoints(placed(film.truth[frame], point[None]), np.zeros(3), np.zeros(3), *lens)[0]
    return tuple(pixel.ravel()[::-1].round().astype(int))


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    return Film(tmp_path_factory.mktemp("sharp"), frames=1, height=720)


def test_clicks_that_err_by_a_pixel_at_720p_place_the_tumour_within_1_mm(sharp, tmp_path):
    assert sharp.errors(sharp.overlay(tmp_path))[0] < 1


def test_clicks_or_a_calibration_of_another_size_of_picture_are_refused(sharp, tmp_path):
    np.savetxt(halved := tmp_path / "halved.csv", sharp.clicks / [1, 1, 1, 2, 2])
    (longer := tmp_path / "longer.json").write_text(
        '{"K": [1800, 0, 649, 0, 1800, 353, 0, 0, 1], "D": [-0.28, 0.1, 0, 0]}'
    )
    for wrong in ({"pairs": halved}, {"camera": longer}):
        with pytest.raises(SystemExit, match="another focal length"):
            sharp.overlay(tmp_path, **wrong)


def test_it_holds_the_tumour_for_300_frames_and_draws_nothing_while_covered(film, tmp_path, capsys):
    rows = film.overlay(tmp_path)
    errors, hidden = film.errors(rows), np.array([float(row["hidden"]) for row in film.truth])
    assert len(rows) == 300
    assert errors[-1] < 2
    assert np.nanmax(errors) < 3.5  # the default --max-error
    assert hidden[50:130].max() > 0.2
    assert not np.isnan(errors[:170][hidden[:170] < 0.3]).any()  # It goes on beside the instrument.
    covered = np.flatnonzero(hidden == 1)
    assert len(covered) > 10
    assert {(rows[i]["status"], rows[i]["tx"], rows[i]["reprojection_error"]) for i in covered} == {
        ("lost", "", "")
    }
    assert not np.isnan(errors[225:]).any()
    assert all(0 < float(row["reprojection_error"]) < 3 for row in rows if row["status"] == "tracked")
    lost = np.flatnonzero(np.isnan(errors))
    assert f"Tracking was lost, and no model is drawn, in frames {lost[0]} to " in capsys.readouterr().out

    videos = zip(frames_of(film.video), frames_of(tmp_path / "out.mp4"), strict=True)
    for index, (before, after) in enumerate(videos):
        if index not in lost and index % 50:
            continue
        change = cv2.blur(cv2.absdiff(before, after), (5, 5)).max(axis=2)
        if index in lost:
            assert change[:20].mean() > 40  # the banner
            assert change[40:].max() < 25
        else:
            blue, green, red = after[pixel_of(film, index, film.tumour)].astype(int)
            assert min(red, green) > blue + 40  # The tumour shows in yellow, through the kidney.
            assert 0.1 < (change > 12).mean() < 0.6


def test_the_model_is_drawn_where_the_organ_is(film):
    """On black, in the true pose, the outline is that of the phantom's own renderer."""
    scene = Scene(Organ(read_segmentation(film.label)), (640, 360), film.seed)
    painter = Painter(read_model([film.mesh]), read_camera(film.camera, (640, 360))[0])
    for index in (0, 150):
        drawn = (
            painter.paint(np.zeros((360, 640, 3), np.uint8), Pose(*scene.hand.pose(index))).max(axis=2) > 12
        )
        organ = scene.unobstructed(index)[1] > 0
        assert (drawn & organ).sum() / (drawn | organ).sum() > 0.94


@pytest.mark.usefixtures("unpainted")
def test_a_large_thing_that_rests_and_then_moves_off_does_not_take_the_model_along(film, tmp_path):
    [still] = first_frames(film, 1)
    cloth = mottled()

    def frames():
        yield still
        for shift in [0] * 45 + list(range(0, 60, 2)):
            yield np.hstack([cloth[:, 200 - shift : 540], still[:, 340 + shift :]])

    rows = film.overlay(tmp_path, video=edited(tmp_path, frames()))
    places = np.array([placed(row, film.tumour) for row in rows if row["rx"]])
    assert len(places) > 45
    assert np.linalg.norm(places - places[0], axis=1).max() < 1


@pytest.mark.usefixtures("unpainted")
def test_text_and_a_rim_that_stay_on_the_screen_do_not_hold_the_model_there(film, tmp_path):
    rim = cv2.circle(np.zeros((360, 640, 3), np.uint8), (320, 180), 170, (255,) * 3, cv2.FILLED)
    frames = [frame & rim for frame in first_frames(film, 30)]
    for frame, row in itertools.product(frames, (130, 230)):
        cv2.putText(frame, "REC 00:12:34 LIGHT 80", (170, row), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (230,) * 3, 2)
    errors = film.errors(film.overlay(tmp_path, video=edited(tmp_path, frames)))
    assert np.linalg.norm(placed(film.truth[29], film.tumour) - placed(film.truth[0], film.tumour)) > 5
    assert errors.max() < 2


@pytest.mark.usefixtures("unpainted")
def test_points_are_replaced_until_none_of_the_first_is_left(film, tmp_path):
    [still] = first_frames(film, 1)
    stain = mottled()
    columns = np.arange(640)[:, None] % 160
    frames = (np.where(columns < 1.5 * index, stain, still) for index in range(120))
    rows = film.overlay(tmp_path, video=edited(tmp_path, frames))
    assert rows[-1]["status"] == "tracked"
    assert np.linalg.norm(placed(rows[-1], film.tumour) - placed(rows[0], film.tumour)) < 1
    assert float(rows[-1]["uncertainty"]) > float(rows[1]["uncertainty"])


@pytest.mark.usefixtures("unpainted")
def test_other_scenes_are_never_taken_for_the_organ_and_it_is_found_again(film, tmp_path):
    frames = list(frames_of(film.video))
    other = Film(tmp_path / "other", frames=6, seed=201)
    strangers = [*frames_of(other.video), frames[0][:, ::-1].copy(), frames[0] * 0, frames[0] * 0 + 255]
    rows = film.overlay(tmp_path, video=edited(tmp_path, [frames[0], *strangers, *frames[280:283]]))
    assert [row["status"] for row in rows[1:10]] == ["lost"] * 9
    assert np.linalg.norm(placed(rows[-1], film.tumour) - placed(film.truth[282], film.tumour)) < 2


@pytest.mark.usefixtures("unpainted")
@pytest.mark.parametrize("hides_a_pair", [True, False])
def test_a_neighbour_that_the_video_lacks_is_not_tracked(film, tmp_path, capsys, hides_a_pair):
    """A liver that was pulled aside. If the kidney's texture were placed on it, the depth would be wrong."""
    truth = film.truth[0]
    turn = Rotation.from_rotvec([float(truth[key]) for key in ("rx", "ry", "rz")])
    eye, points = -turn.inv().apply(placed(truth, np.zeros(3))), film.clicks[:, :3]
    liver = trimesh.creation.icosphere(4, 24).apply_translation(0.7 * points[0] + 0.3 * eye)
    if not hides_a_pair:  # Then it has holes, through which the pairs are seen.
        ways, to_pairs = (trimesh.unitize(each - eye) for each in (liver.triangles_center, points))
        liver.update_faces((ways @ to_pairs.T).max(axis=1) < np.cos(0.03))
    (scene := trimesh.load_scene(film.mesh)).add_geometry(liver, geom_name="liver")
    scene.export(mesh := tmp_path / "both.glb")
    errors = film.errors(film.overlay(tmp_path, mesh=mesh, video=edited(tmp_path, first_frames(film, 30))))
    assert errors.max() < 2
    assert ("would hide a pair: liver." in capsys.readouterr().out) == hides_a_pair


def test_the_organ_that_the_pairs_lie_on_is_translucent_under_any_name(film, tmp_path):
    names = NAMES.replace("kidney", "Niere")
    slender(f"mesh {{}} -o {{}} --labels {names}", film.label, mesh := tmp_path / "other.glb")
    film.overlay(tmp_path, mesh=mesh, video=edited(tmp_path, first_frames(film, 1)))
    [drawn] = frames_of(tmp_path / "out.mp4")
    blue, green, red = drawn[pixel_of(film, 0, film.tumour)].astype(int)
    assert min(red, green) > blue + 40
    assert red > green


def test_the_frame_of_typed_pairs_is_given_by_a_column_or_the_option(film, tmp_path):
    video = edited(tmp_path, [mottled(), *first_frames(film, 1)])
    np.savetxt(bare := tmp_path / "bare.txt", film.clicks)
    numbered = np.column_stack([film.clicks, np.ones(8)])
    np.savetxt(titled := tmp_path / "a.csv", numbered, "%f", ",", header="x,y,z,u,v,Frame no.", comments="")
    for pairs, option in (bare, "--frame 1"), (titled, ""):
        rows = film.overlay(tmp_path, f"--overwrite {option}", video=video, pairs=pairs)
        assert [row["status"] for row in rows] == ["waiting", "tracked"]
    with pytest.raises(SystemExit, match="is of frame 1, not 0"):
        film.overlay(tmp_path, "--overwrite --frame 0", video=video, pairs=titled)


def test_a_later_frame_a_larger_video_and_a_mesh_in_several_files(film, tmp_path, capsys):
    frames = first_frames(film, 3)
    large = (cv2.resize(frame, (1920, 1080)) for frame in [frames[0] * 0, *frames])
    clicks = np.column_stack([film.clicks[:, :3], 3 * film.clicks[:, 3:] + 1, np.ones(8)])
    np.savetxt(pairs := tmp_path / "pairs.csv", clicks, delimiter=",", header="x,y,z,u,v,frame", comments="")
    slender(f"mesh {{}} -o {{}} --labels {NAMES}", film.label, tmp_path / "m.stl")
    inputs = *tmp_path.glob("*.stl"), edited(tmp_path, large, (1920, 1080)), film.camera, pairs
    outputs = tmp_path / "out.avi", tmp_path / "table.csv"
    slender("overlay {} {} {} {} {} --camera {} --pairs {} -o {} --poses {}", *inputs, *outputs)
    assert "taken as scaled" in capsys.readouterr().out
    waiting, *rows = rows_of(outputs[1])
    assert (waiting["status"], len(rows)) == ("waiting", 3)
    assert film.errors(rows).max() < 2
    assert [frame.shape for frame in frames_of(outputs[0])] == [(1080, 1920, 3)] * 4


def test_a_video_that_is_cut_short_is_done_as_far_as_it_goes(film, tmp_path, capsys):
    content = (video := edited(tmp_path, first_frames(film, 10))).read_bytes()
    video.write_bytes(content[: len(content) // 2])
    assert 3 <= len(film.overlay(tmp_path, video=video)) <= 6
    assert "states 10 frames" in capsys.readouterr().out


def test_refusals_and_interruptions_leave_no_file_and_replace_none(film, tmp_path, monkeypatch):
    def refusal(options="", **inputs):
        with pytest.raises(SystemExit) as stop:
            film.overlay(tmp_path, options, **inputs)
        return str(stop.value)

    blank = edited(tmp_path, [np.full((360, 640, 3), 90, np.uint8)])
    (cut := tmp_path / "cut.glb").write_bytes(film.mesh.read_bytes()[:5000])
    (text := tmp_path / "text.stl").write_text("no mesh")
    shutil.copy(film.pairs, mine := tmp_path / "mine.csv")
    before = set(tmp_path.iterdir())
    assert "some texture" in refusal(video=blank)
    assert "not a video" in refusal(video=cut)
    assert "not a file" in refusal(video=tmp_path / "absent.mp4")
    assert "cut short" in refusal(mesh=cut)
    assert "no triangles" in refusal(mesh=text)
    assert "--max-error is 0.01" in refusal("--max-error 0.01")
    assert "add --overwrite" in refusal(f"--poses '{mine}'")
    assert "also an input" in refusal(f"--poses '{mine}' --overwrite", pairs=mine)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Painter, "paint", interrupt)
    assert refusal() == "130"
    assert set(tmp_path.iterdir()) == before
    assert mine.read_bytes() == film.pairs.read_bytes()
