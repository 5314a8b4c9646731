"""The picking page, by real clicks in headless Chromium."""

import shutil

import numpy as np
import pytest
import trimesh
from filming import Film, refusal
from playwright.sync_api import sync_playwright
from workspace import slender

from nnunetv2_slender.guidance.pairs import read_pairs

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return Film(tmp_path_factory.mktemp("film"), frames=3)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


class Picker:
    """An open page. Its `incidents` are the errors, dialogs and requests that it caused."""

    def __init__(self, page, path):
        self.page, self.path, self.incidents = page, path, []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda incident: self.incidents.append(incident))
        page.on(
            "request", lambda r: r.url.startswith(("data:", path.as_uri())) or self.incidents.append(r.url)
        )
        page.goto(path.as_uri())
        self.boxes = {name: page.locator(f"#{name}").bounding_box() for name in ("model", "frame")}

    def place(self, pane, offset):
        """On the screen, from the middle of a pane."""
        box = self.boxes[pane]
        return box["x"] + box["width"] / 2 + offset[0], box["y"] + box["height"] / 2 + offset[1]

    def click(self, pane, offset):
        self.page.mouse.click(*self.place(pane, offset))

    def last_row(self):
        cells = self.page.locator("#pairs tr").last.locator("td").all_text_contents()
        return np.array([float(text or "nan") for text in cells[1:6]])

    def status(self):
        return self.page.get_by_role("status").inner_text()

    def save(self):
        with self.page.expect_download() as download:
            self.page.get_by_role("button", name="Save").click()
        download.value.save_as(target := self.path.with_name(download.value.suggested_filename))
        return target


@pytest.fixture
def open_picker(browser, tmp_path):
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 1000})

    def opened(mesh, video, options=""):
        slender(f"pick {{}} {{}} -o {{}} {options}", mesh, video, path := tmp_path / "pick.html")
        return Picker(context.new_page(), path)

    yield opened
    context.close()


def test_clicked_pairs_put_the_overlay_on_the_tumour(film, open_picker, tmp_path):
    picker = open_picker(film.mesh, film.video)
    # From the front, x runs right and z up. Two clicks tell the scale.
    picker.click("model", (40, 0))
    right = picker.last_row()
    picker.click("model", (0, 0))
    middle = picker.last_row()
    picker.page.get_by_role("button", name="Remove pair 1").click()
    scale, zoom = 40 / (right[0] - middle[0]), picker.boxes["frame"]["width"] / 640

    for x, _, z, u, v in film.clicks:
        picker.click("model", ((x - middle[0]) * scale, (middle[2] - z) * scale))
        picker.click("frame", ((u - 319.5) * zoom, (v - 179.5) * zoom))
    pairs = read_pairs(saved := picker.save())
    assert np.abs(pairs.pixels - film.clicks[:, 3:]).max() < 0.25
    assert np.median(np.linalg.norm(pairs.points - film.clicks[:, :3], axis=1)) < 0.6
    assert film.errors(film.overlay(tmp_path, pairs=saved)).max() < 1.5
    assert picker.incidents == []


def test_turning_zooming_and_hiding_keep_clicks_true_and_names_stay_text(film, open_picker, tmp_path):
    balls = {
        MARKUP: trimesh.creation.icosphere(4, radius=30),
        "core": trimesh.creation.icosphere(4, radius=20),
    }
    trimesh.Scene(balls).export(mesh := tmp_path / "balls.glb")
    picker = open_picker(mesh, film.video)
    mouse = picker.page.mouse

    def picked(pane, offset=(0, 0)):
        picker.click(pane, offset)
        return picker.last_row()[:3] if pane == "model" else picker.last_row()[3:]

    assert picked("model") == pytest.approx([0, -30, 0], abs=0.2)
    for _ in range(6):
        picker.page.keyboard.press("ArrowRight")
    assert picked("model") == pytest.approx([-30, 0, 0], abs=0.2)
    mouse.down()
    mouse.move(*picker.place("model", (0, 100)), steps=2)
    mouse.up()
    assert picker.last_row()[:3] == pytest.approx([-30, 0, 0], abs=0.2)  # A drag is no click.
    assert picked("model")[2] > 15
    picker.page.get_by_label(MARKUP).uncheck()
    assert np.linalg.norm(picked("model", (30, 50))) == pytest.approx(20, abs=0.1)
    picker.click("model", (250, 250))
    assert "missed the model" in picker.status()

    picker.page.get_by_role("button", name="Remove").click()
    before = picked("frame", (100, -50))
    beside = picked("frame", (110, -50))
    mouse.move(*picker.place("frame", (100, -50)))
    for _ in range(4):
        mouse.wheel(0, -100)
    assert picked("frame", (110, -50))[0] - before[0] < 0.7 * (beside[0] - before[0])
    assert picked("frame", (100, -50)) == pytest.approx(before, abs=0.6)
    assert picker.incidents == []
    picker.page.set_viewport_size({"width": 400, "height": 800})
    assert picker.page.evaluate("document.documentElement.scrollWidth") == 400


def test_earlier_pairs_come_back_and_too_few_or_collinear_ones_cannot_be_saved(film, open_picker, tmp_path):
    table = np.array([*((i, 2 * i, 0, 10 * i, 10 * i * i, 2) for i in range(4)), (9, 0, 5, 300, 20, 2)])
    header = "x;y;z;u;v;frame"
    np.savetxt(earlier := tmp_path / "earlier.csv", table, delimiter=";", header=header, comments="")
    picker = open_picker(film.mesh, film.video, f"--pairs '{earlier}'")
    save = picker.page.get_by_role("button", name="Save")
    for number, reason in ((5, "on the model are collinear"), (2, "there are 3")):
        picker.page.get_by_role("button", name=f"Remove pair {number}").click()
        assert reason in picker.status()
        assert save.is_disabled()
    picker.click("frame", (0, 0))
    assert (picker.status(), save.is_disabled()) == ("Now click point 4 on the model.", True)
    picker.page.get_by_role("button", name="Undo").click(click_count=3)
    assert np.loadtxt(picker.save(), delimiter=",", skiprows=1).tolist() == table.tolist()


def test_a_frame_that_the_video_lacks_and_a_page_that_exists_are_refused(film, tmp_path):
    inputs = film.mesh, film.video
    assert "has 3 readable frames" in refusal("pick {} {} -o {} --frame 3", *inputs, tmp_path / "a.html")
    assert "must end in .html" in refusal("pick {} {} -o {}", *inputs, tmp_path / "pairs.csv")
    (tmp_path / "a.html").write_text("mine")
    assert "add --overwrite" in refusal("pick {} {} -o {}", *inputs, tmp_path / "a.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
