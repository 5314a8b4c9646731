"""`slender convert` on generated files. What it writes is read back with nnU-Net's own readers."""

import gzip
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from files import GREY, MASK, RGB, STACK, STACK_MASK, palette, picture, save, series, volume
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from PIL import Image
from workspace import read_json

from nnunetv2_slender.datasets.splits import grouped_splits, held_out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.png", MASK * 255),
        ("a.png", MASK * 254),
        ("a.png", MASK * np.uint16(65280)),
        ("a.png", MASK.astype(bool)),
        ("a.png", np.dstack([MASK * 255] * 3)),
        ("a.png", np.dstack([MASK * 255, np.full_like(MASK, 255)])),
        ("a.gif", palette(MASK)),
        ("a.png", palette(1 - MASK, [255, 255, 255, 0, 0, 0])),
        ("a.tif", MASK.astype(np.float32)),
        ("a.ah.ppm.gz", gzip.compress(b"P5 16 12 255\n" + (MASK * 255).tobytes())),
    ],
    ids=["255", "254", "65280", "1-bit", "rgb", "alpha", "palette", "white first", "float", "ppm.gz"],
)
def test_binary_labels_become_0_and_1(convert, capsys, name, content):
    dataset = convert({"a.png": RGB}, {name: content})
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), MASK)
    assert "becomes 1 (foreground)" in capsys.readouterr().out


@pytest.mark.parametrize("options", ["", "--threshold 127"])
def test_masks_of_1_and_of_255_may_be_mixed(convert, options):
    dataset = convert({"a.png": RGB, "b.png": RGB}, {"a.png": MASK, "b.png": MASK * 255}, options)
    assert all(np.array_equal(picture(dataset / f"labelsTr/{case}.png"), MASK) for case in "ab")


def test_class_ids_are_kept_even_when_each_file_has_one(convert):
    dataset = convert({"a.png": RGB, "b.png": RGB}, {"a.png": palette(MASK), "b.png": palette(2 * MASK)})
    assert np.array_equal(picture(dataset / "labelsTr/b.png"), 2 * MASK)
    assert read_json(dataset / "dataset.json")["labels"] == {"background": 0, "class_1": 1, "class_2": 2}


def test_named_values_become_consecutive_ids_with_ignore_last(convert):
    ids = GREY % 4
    label = np.array([0, 128, 255, 7], np.uint8)[ids]
    dataset = convert({"a.png": RGB}, {"a.png": label}, "--labels vein=255,ignore=7,artery=128")
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), ids)
    assert read_json(dataset / "dataset.json")["labels"] == {
        "background": 0,
        "artery": 1,
        "vein": 2,
        "ignore": 3,
    }


def test_the_background_may_have_another_value(convert):
    dataset = convert({"a.png": RGB}, {"a.png": MASK + 1}, "--labels background=1,vessel=2")
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), MASK)


def test_a_threshold_on_class_ids_empties_a_mask_of_ones(convert):
    dataset = convert({"a.png": RGB, "b.png": RGB}, {"a.png": MASK, "b.png": MASK + 1}, "--threshold 1")
    assert not picture(dataset / "labelsTr/a.png").any()
    assert np.array_equal(picture(dataset / "labelsTr/b.png"), MASK)


def test_skipped_files_are_named(convert, capsys):
    convert({"a.png": RGB, "b.webp": RGB, "Thumbs.db": b""}, {"a.png": MASK})
    assert "not images we read: b.webp\n" in capsys.readouterr().out


def test_soft_labels_are_thresholded(convert):
    dataset = convert({"a.png": RGB}, {"a.png": GREY}, "--threshold 100 --labels road=1")
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), GREY > 100)
    assert read_json(dataset / "dataset.json")["labels"] == {"background": 0, "road": 1}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.png", np.dstack([RGB, np.full_like(GREY, 255)]), RGB),
        ("a.PPM", RGB, RGB),
        ("a.png", STACK[0], STACK[0]),
        ("a.tif", STACK[0], STACK[0]),
        ("a.tif", lambda path: tifffile.imwrite(path, RGB), RGB),
        ("a.gif", palette(MASK), np.dstack([MASK * 255, 0 * MASK, 0 * MASK])),
    ],
    ids=["rgba", "ppm", "16-bit png", "16-bit tiff", "rgb tiff", "palette"],
)
def test_pixel_values_are_kept(convert, name, content, expected):
    dataset = convert({name: content}, {"a.png": MASK})
    assert np.array_equal(picture(dataset / "imagesTr/a_0000.png"), expected)


def test_a_jpeg_is_turned_as_viewers_show_it(convert, workspace):
    exif = Image.Exif()
    exif[0x0112] = 6
    dataset = convert({"a.JPG": lambda path: Image.fromarray(RGB).save(path, exif=exif)}, {"a.png": MASK.T})
    with Image.open(workspace.directory / "images/a.JPG") as stored:
        assert np.array_equal(picture(dataset / "imagesTr/a_0000.png"), np.rot90(stored, -1))


def test_pairs_follow_names_not_positions(convert):
    names = ["1", "10", "œil gauche v1.2"]
    masks = {name: np.roll(MASK, i) for i, name in enumerate(names)}
    junk = {".DS_Store": b"x", "._1.png": b"x", "Thumbs.db": b"x"}
    dataset = convert({f"{n}.png": RGB for n in names} | junk, {f"{n}_mask.png": m for n, m in masks.items()})
    assert all(np.array_equal(picture(dataset / f"labelsTr/{n}.png"), mask) for n, mask in masks.items())


def test_test_cases_groups_and_fields_of_view(convert, workspace):
    names = [f"p{person}_{eye}.png" for person in range(7) for eye in "LR"]
    for name in names:
        save(workspace.directory / "fov" / name, 255 * (1 - MASK))
    options = f"--group '(p.)_[LR]' --test p6_L p6_R --fov '{workspace.directory / 'fov'}'"
    dataset = convert(dict.fromkeys(names, RGB), dict.fromkeys(names, MASK), options)
    assert sorted(path.name for path in (dataset / "imagesTs").iterdir()) == [
        "p6_L_0000.png",
        "p6_R_0000.png",
    ]
    assert np.array_equal(picture(dataset / "fovTs/p6_L.png"), 1 - MASK)
    assert read_json(dataset / "dataset.json")["numTraining"] == 12
    for split in read_json(dataset / "splits_final.json"):
        assert not {case[:2] for case in split["train"]} & {case[:2] for case in split["val"]}


@given(st.dictionaries(st.text(min_size=1), st.sampled_from("abcdefgh"), min_size=1))
def test_folds_validate_each_case_once_and_keep_groups_whole(groups):
    splits = grouped_splits(groups)
    count = len(set(groups.values()))
    assert len(splits) == (min(5, count) if count > 1 else 0)
    if splits:
        assert sorted(case for split in splits for case in split["val"]) == sorted(groups)
    for split in splits:
        assert sorted(split["train"] + split["val"]) == sorted(groups)
        assert not {groups[case] for case in split["train"]} & {groups[case] for case in split["val"]}


def slice_by_slice(path):
    for layer in STACK:
        tifffile.imwrite(path, layer, append=True)


@pytest.mark.parametrize("stack", [STACK, slice_by_slice])
def test_a_stack_of_three_slices_is_a_volume_with_the_given_spacing(convert, stack):
    dataset = convert({"a.tif": stack}, {"a.tif": STACK_MASK}, "--spacing 5 2 1 --unit um")
    array, properties = SimpleITKIO().read_images([str(dataset / "imagesTr/a_0000.nii.gz")])
    assert np.array_equal(array[0], STACK)
    assert list(properties["spacing"]) == [5, 2, 1]
    assert read_json(dataset / "dataset.json")["unit"] == "um"


def test_volumes_keep_their_geometry(convert):
    label = volume(STACK_MASK, spacing=(0.5, 0.7, 2.499999))
    dataset = convert({"a.nrrd": volume(STACK)}, {"a.nii.gz": label}, "--channels CT")
    for file, array in (("imagesTr/a_0000.nii.gz", STACK), ("labelsTr/a.nii.gz", STACK_MASK)):
        written = sitk.ReadImage(dataset / file)
        assert np.array_equal(sitk.GetArrayFromImage(written), array)
        for get in (sitk.Image.GetSpacing, sitk.Image.GetOrigin, sitk.Image.GetDirection):
            assert get(written) == pytest.approx(get(volume(STACK)), abs=1e-6)
    assert read_json(dataset / "dataset.json")["channel_names"] == {"0": "CT"}


def time_lapse(path):
    tifffile.imwrite(path, np.stack([STACK, STACK]), imagej=True, metadata={"axes": "TZYX"})


def at_72_dpi(path):
    tifffile.imwrite(path, STACK, photometric="minisblack", resolution=(72, 72), resolutionunit="inch")


def two_series(folder):
    series(STACK)(folder)
    series(STACK, uid="1.2.4")(folder)


def with_a_damaged_end(folder):
    series(STACK)(folder)
    (folder / "IM372").write_bytes((folder / "IM372").read_bytes()[:200])


def cut_short(path):
    sitk.WriteImage(volume(STACK), path)
    path.write_bytes(path.read_bytes()[:-100])


def upside_down(path):
    tifffile.imwrite(path, GREY, extratags=[(274, "H", 1, 3)])


A_PICTURE, A_MASK, A_VOLUME = {"a.png": RGB}, {"a.png": MASK}, {"a.nii": volume(STACK)}
TWO = {"a1.png": MASK, "a2.png": MASK}
REFUSALS = [
    (TWO, {"a1.png": palette(MASK), "a2.png": palette(MASK, [0, 0, 0, 0, 0, 255])}, "", "different colours"),
    (A_PICTURE, {"a.png": palette(MASK, [255, 0, 0, 0, 0, 0])}, "", "colour-coded"),
    (A_PICTURE, {"a.png": MASK + 1}, "", "no 0 for the background"),
    (A_PICTURE, {"a.png": GREY % 3}, "--labels a=1,b=2,c=20", "no file has: 20"),
    (A_PICTURE, {"a.png": MASK * 100}, "--threshold 127", "0 and 100, which --threshold 127 would empty"),
    ({"a.nii": cut_short}, {"a.nii": volume(STACK_MASK)}, "", "a.nii. It may be damaged"),
    ({"a.nii.gz": cut_short}, {"a.nii": volume(STACK_MASK)}, "", "a.nii.gz. It may be damaged"),
    ({"a.nii": volume(np.where(STACK_MASK, np.nan, 0))}, {"a.nii": volume(STACK_MASK)}, "", "holds NaN"),
    ({"a.tif": upside_down}, A_MASK, "", "orientation tag"),
    ({"a.tif": b"II*\0"}, A_MASK, "", "a.tif. It may be damaged"),
    ({"a.pgm": b"P5 16 12 4095\n" + STACK[0].byteswap().tobytes()}, A_MASK, "", "do not run to 255"),
    (A_PICTURE, {"a.png": GREY}, "", r"a\.png.*--threshold"),
    (A_PICTURE, {"a.jpg": MASK}, "", r"a\.jpg is a JPEG.*--threshold"),
    (A_PICTURE, {"a.png": RGB}, "", r"a\.png is colour-coded"),
    (A_PICTURE, {"a.png": GREY % 3 * 100}, "", "100, 200.*--labels"),
    (A_PICTURE, {"a.png": GREY % 3}, "--labels vein=1", "does not name: 2"),
    (A_PICTURE, A_MASK, "--labels vein=0", "background is 0 unless"),
    (A_PICTURE, {"a.png": 0 * MASK}, "", "Every training label is empty"),
    (A_PICTURE, {"a.png": MASK.T}, "", r"images.a\.png and .*labels.a\.png differ in size"),
    (A_PICTURE, A_MASK, "--test b", "the cases are: a"),
    (A_PICTURE, A_MASK, "--test a", "No case is left"),
    (A_PICTURE, A_MASK, "--channels CT", "1 name.*3 channel"),
    (A_PICTURE, A_MASK, "--spacing 1 1 1", "its spacing is Y X"),
    (A_PICTURE, A_MASK, "--name ../x", "cannot be named"),
    (A_PICTURE, A_MASK, "--id 1000", "1 to 999"),
    (TWO, TWO, "--group a --test a1", "add them to --test: a2"),
    (TWO, TWO, "--group x", "matches none"),
    ({"a1.png": RGB, "a2.png": GREY}, TWO, "", "a2 is a picture with 1 channel"),
    ({"a.png": RGB, "b.png": RGB}, {"a.png": MASK, "c.png": MASK}, "", r"label: b\.png\n.*image: c\.png"),
    ({"a.png": RGB, "a.jpg": RGB}, A_MASK, "", "would both be the case 'a'"),
    ({"a.png": np.dstack([RGB, GREY])}, A_MASK, "", r"a\.png: its alpha channel varies"),
    ({"a1.png": GREY, "a2.tif": GREY / 7}, TWO, "", "a2 has float64 pixels"),
    ({"a_seg.png": RGB}, {"a_seg.png": MASK}, "", "ends in _seg"),
    (A_PICTURE, A_MASK, "--hold-out 0.5", "two independent"),
    (TWO, TWO, "--hold-out 20", "between 0 and 1"),
    ({"a": two_series}, {"a.nii": volume(STACK_MASK)}, "", "holds 2 DICOM series"),
    ({"a": with_a_damaged_end}, {"a.nii": volume(STACK_MASK)}, "", "IM372 is damaged"),
    ({"a": series(STACK, [(0, 0, 0), (0, 0, 2), (0, 0, 6)])}, A_MASK, "", "2 to 4 mm apart"),
    ({"a": series(STACK, [(0, 0, 0), (0, 1, 2), (0, 2, 4)])}, A_MASK, "", "tilted gantry"),
    ({"a.tif": at_72_dpi}, {"a.tif": STACK_MASK}, "", "a.tif needs a voxel size"),
    ({"a.png": b"not a picture"}, A_MASK, "", r"Cannot read .*a\.png"),
    ({"a.tif": b""}, A_MASK, "", r"Cannot read .*a\.tif"),
    ({"a.nii.gz": b"not a volume"}, A_MASK, "", r"Cannot read .*a\.nii\.gz"),
    ({"notes.txt": b""}, A_MASK, "", "holds no image"),
    ({"a.tif": STACK}, {"a.tif": STACK_MASK}, "", "Give --spacing"),
    ({"a.tif": STACK}, {"a.tif": STACK_MASK}, "--spacing 0 1 1", "positive"),
    ({"a.tif": time_lapse}, {"a.tif": STACK_MASK}, "--spacing 1 1 1", "its axes are TZYX"),
    (A_VOLUME, {"a.nii": volume(STACK_MASK, spacing=(1, 1, 1))}, "", "differ in spacing"),
    (A_VOLUME, {"a.nii": volume(STACK_MASK, direction=np.eye(3).ravel())}, "", "differ in direction"),
]


@pytest.mark.parametrize(
    ("image_files", "label_files", "options", "message"), REFUSALS, ids=[r[-1] for r in REFUSALS]
)
def test_bad_input_is_refused_and_nothing_is_written(
    convert, workspace, image_files, label_files, options, message
):
    with pytest.raises(SystemExit, match=message):
        convert(image_files, label_files, options)
    assert not list(workspace.raw.glob("*"))


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.nrrd", b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2048 2048 2048\nencoding: raw\n\n", "2,147"),
        ("a.png", png_header(13350, 13350), "178,000,000"),
        ("a.png", png_header(10**5, 10**5), "178,000,000"),
        ("a.ppm.gz", gzip.compress(b"P5 20000 20000 255\n"), "178,000,000"),
    ],
    ids=["nrrd", "png", "huge png", "ppm.gz"],
)
def test_an_image_past_the_limit_is_refused_from_its_header(convert, name, content, limit):
    with pytest.raises(SystemExit, match=f"past the limit of {limit}"):
        convert({name: content}, A_MASK)


def test_memory_does_not_grow_with_the_number_of_images(convert, workspace):
    image, mask = np.tile(RGB, (30, 30, 1)), np.tile(MASK, (30, 30))
    for folder, pixels in (("images", image), ("labels", mask)):
        save(first := workspace.directory / folder / "0.png", pixels)
        for number in range(1, 150):
            first.with_stem(str(number)).write_bytes(first.read_bytes())
    convert({}, {}, "--id 6")  # What is imported would count.
    tracemalloc.start()
    convert({}, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * image.nbytes


@given(
    st.dictionaries(st.text(min_size=1), st.sampled_from("abcdefgh")),
    st.floats(0.01, 0.99),
    st.integers(0, 9),
)
def test_a_hold_out_takes_whole_groups_and_comes_within_one_of_its_share(groups, share, seed):
    groups |= {"1": "x", "2": "y"}
    test = held_out(groups, share, seed)
    assert 0 < len(test) < len(groups)
    assert not {groups[case] for case in test} & {groups[case] for case in groups.keys() - test}
    largest = max(list(groups.values()).count(group) for group in groups.values())
    assert abs(len(test) - share * len(groups)) <= largest
    assert test == held_out(dict(reversed(groups.items())), share, seed)


def test_the_seed_chooses_the_hold_out(convert, workspace):
    names = [f"p{person}_{eye}.png" for person in range(10) for eye in "LR"]
    chosen = []
    for number, seed in ((5, 0), (6, 0), (7, 1)):
        options = f"--id {number} --group p. --hold-out 0.2 --seed {seed}"
        convert(dict.fromkeys(names, RGB), dict.fromkeys(names, MASK), options)
        chosen.append({path.stem for path in workspace.raw.glob(f"Dataset00{number}_Pairs/labelsTs/*")})
    assert chosen[0] == chosen[1] != chosen[2]
    assert [(len(test), len({case[:2] for case in test})) for test in chosen] == [(4, 2)] * 3


def test_a_taken_id_is_refused(convert):
    dataset = convert(A_PICTURE, A_MASK)
    with pytest.raises(SystemExit, match="The id 5 is taken"):
        convert(A_PICTURE, {"a.png": 1 - MASK}, "--name Other")
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), MASK)
