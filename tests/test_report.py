"""The HTML report, in headless Chromium."""

import base64
import io
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageColor
from playwright.sync_api import sync_playwright
from results import CASES, Results, write_log
from shapes import ball
from workspace import slender

from nnunetv2_slender.comparison.report.overlays import COLOURS, Backdrop, error_picture
from nnunetv2_slender.comparison.scoring.cases import Case

MARKUP = "<img src=x onerror=alert(1)>$a^$"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def page(browser, workspace):
    """An open report. Its `incidents` are the errors, dialogs and requests that it caused."""
    results = Results(workspace, ["<script>", *CASES[1:]], ("=1+1", MARKUP))
    run = results.add("nnUNetTrainerCMR", [15, *range(1, 10)], npz=True)
    results.add("nnUNetTrainer", 12, npz=True)
    results.add(MARKUP, 30)
    write_log(run / "fold_0", range(5))
    slender("leaderboard 7 --html {}", path := workspace.directory / "report.html")
    page = browser.new_context(offline=True).new_page()
    page.incidents = []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda incident: page.incidents.append(incident))
    page.on("request", lambda request: request.url.startswith("data:") or page.incidents.append(request.url))
    page.goto(path.as_uri())
    page.incidents.remove(path.as_uri())
    yield page
    page.context.close()


def content(image):
    return base64.b64decode(image.get_attribute("src").partition(",")[2])


def pixels_of(picture, kind):
    pixels = np.asarray(Image.open(io.BytesIO(picture)), int)
    return np.abs(pixels - ImageColor.getrgb(COLOURS[kind])).max(axis=-1) < 40


def test_it_is_complete_offline_and_names_stay_text(page):
    assert page.incidents == []
    assert page.locator("script").count() == 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("section h2").all_text_contents() == ["=1+1", MARKUP]
    assert (
        page.locator(".verdict").inner_text() == f"nnUNetTrainerCMR is better than nnUNetTrainer, {MARKUP}."
    )

    def words(title):
        return "".join(ElementTree.fromstring(content(page.get_by_alt_text(title).first)).itertext())

    assert "β" in words("Learning curves")
    assert MARKUP in words("Spread over cases")
    assert "AUC-PR" in words("ROC and precision-recall curves")
    assert (
        page.get_by_text("Best case: case_01").count()
        == page.get_by_text("Worst case: <script>").count()
        == 2
    )
    picture = content(page.get_by_alt_text("The errors of nnUNetTrainerCMR on <script>").first)
    areas = {kind: pixels_of(picture, kind).sum() for kind in COLOURS}
    assert (areas["missed"] / areas["found"], areas["false"]) == (pytest.approx(15 / 25, rel=0.1), 0)

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_tables_sort_by_value_with_gaps_last(page):
    def order_after_clicking(table, title):
        table.get_by_role("button", name=re.compile("^" + re.escape(title))).click()
        return table.locator("tbody td:first-child").all_text_contents()

    means, pooled = (page.locator("#class-1 table").nth(i) for i in range(2))
    best_first = ["nnUNetTrainerCMR", "nnUNetTrainer", MARKUP]
    assert order_after_clicking(means, "Dice") == best_first[::-1]
    assert order_after_clicking(means, "Hausdorff (px)") == best_first  # 6, 12 and 30: not as text
    assert order_after_clicking(means, "Hausdorff (px)") == best_first[::-1]
    assert order_after_clicking(pooled, "AUC-ROC") == [*best_first[1::-1], MARKUP]
    assert order_after_clicking(pooled, "AUC-ROC") == best_first


def test_a_volume_is_projected_three_ways_in_its_true_proportions():
    reference = np.repeat(np.repeat(ball((20, 20, 20), 6), 3, axis=1), 3, axis=2)
    case = Case(reference, reference, None, (3, 1, 1), "mm", None)
    backdrop = Backdrop([np.zeros(np.delete(reference.shape, axis)) for axis in range(3)])
    for view in np.array_split(
        pixels_of(error_picture(case, reference & False, reference, backdrop), "missed"), 3, axis=1
    ):
        assert view.any(axis=0).sum() == pytest.approx(view.any(axis=1).sum(), rel=0.03)
        assert view.mean() == pytest.approx(np.pi * 0.3**2, rel=0.1)
