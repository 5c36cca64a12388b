"""The page in headless Chromium, judged by the pixels that it draws."""

import io
import json
from itertools import pairwise

import numpy as np
import PIL.Image
import pytest
import torch

from slipwarp.geometry import Field, Grid, Image
from slipwarp.inferers.scan import Scan
from slipwarp.report import render
from slipwarp.report.tolerances import Measured

HOSTILE = "</script><img src=x onerror=\"document.title='run'\">{{ 7 * 7 }} & é"
MARKER_MM, SHIFT_MM = np.array([60.0, -40, 50]), np.array([-30.0, 0, 0])  # Left, anterior and superior.


def show(browser, text, path):
    from selenium.webdriver.support.wait import WebDriverWait

    path.write_text(text, encoding="utf-8")
    browser.get(path.as_uri())
    WebDriverWait(browser, 60, 0.05).until(lambda _: browser.execute_script("return 'drawn' in document.body.dataset"))


def choose(browser, name, value):
    browser.find_element("css selector", f"[name={name}][value='{value}'] + span").click()


def pixels(browser, row, plane):
    canvas = browser.find_element("css selector", f"canvas[data-row={row}][data-plane='{plane}']")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
    return np.array(PIL.Image.open(io.BytesIO(canvas.screenshot_as_png)).convert("RGB"), int)


def spot(mask):
    """The centre as (right, up) from the picture's, and the width and height, in pixels."""
    rows, columns = np.nonzero(mask)
    centre = columns.mean() - mask.shape[1] / 2, mask.shape[0] / 2 - rows.mean()
    return np.array(centre), np.ptp(columns) + 1, np.ptp(rows) + 1


def ball(grid, centre_mm, radius_mm):
    return torch.from_numpy(np.linalg.norm(grid.points_mm() - centre_mm, axis=-1) < radius_mm)


@pytest.fixture(scope="module")
def record(result, tmp_path_factory):
    result.save(folder := tmp_path_factory.mktemp("record"))
    return json.loads((folder / "result.json").read_text()) | {"affine_lps_mm": np.eye(4).tolist()}


@pytest.fixture(scope="module")
def marked(record):
    """A ball of water with a dense marker, which the field's shift puts back. The axes are flipped and shuffled."""
    grid = Grid.regular((53, 131, 87), (5, 2, 3), (129, 130, -130), [[0, 0, -1], [0, -1, 0], [1, 0, 0]])
    body = ball(grid, 0, 125)
    fixed, moving = (
        Scan.prepare(Image(1000.0 * (body.int() + ball(grid, centre, 14) - 1), grid), 1.6)
        for centre in (MARKER_MM, MARKER_MM + SHIFT_MM)
    )
    vectors = torch.from_numpy(SHIFT_MM).float().view(3, 1, 1, 1) * ball(grid, MARKER_MM, 50)
    return render(record, Field(vectors, grid), fixed, moving, {})


def go_to_marker(browser):
    for plane, mm in enumerate(MARKER_MM[::-1]):
        labels = browser.execute_script(f"return content.planes[{plane}].labels")
        nearest = np.abs([float(label.split()[2]) - mm for label in labels]).argmin()
        slider = browser.find_element("css selector", f"input[data-plane='{plane}']")
        browser.execute_script(
            "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input', {bubbles: true}))",
            *(slider, int(nearest)),
        )


def test_slices_are_radiological_and_undistorted_and_the_overlay_shows_what_moved(browser, marked, tmp_path):
    show(browser, marked, tmp_path / "report.html")
    go_to_marker(browser)
    # To the right and up: left and anterior; left and superior; posterior and superior.
    for plane, expected_mm in enumerate([(60, 40), (60, 50), (-40, 50)]):
        before, after = (pixels(browser, row, plane) for row in ("Before", "After"))
        centre, width, height = spot(before[..., 0] - before[..., 1] > 50)
        scale = browser.execute_script(f"return boxOf(all('canvas')[{plane}]).scale")
        assert centre / scale == pytest.approx(expected_mm, abs=5)
        assert (width / scale, height / scale) == pytest.approx((27, 27), abs=5)
        assert not (after[..., 0] - after[..., 1] > 50).any()
    before = pixels(browser, "Before", 0)
    assert spot(before[..., 1] - before[..., 0] > 80)[0][0] < spot(before[..., 0] - before[..., 1] > 50)[0][0] - 15


def test_a_maps_colour_is_the_legends_colour_for_that_value(browser, marked, tmp_path):
    show(browser, marked, tmp_path / "report.html")
    go_to_marker(browser)
    choose(browser, "map", "displacement")
    legend = browser.find_element("css selector", "[data-for=displacement] .scale")
    top_mm = float(legend.text.split()[-2])
    bar = np.array(PIL.Image.open(io.BytesIO(legend.find_element("css selector", "div").screenshot_as_png)))
    picture, scale = pixels(browser, "Map", 0), browser.execute_script("return boxOf(all('canvas')[6]).scale")
    row, column = (np.array(picture.shape[:2]) / 2 + scale * np.array([-40, 30])).astype(int)
    water = 144
    colour = (picture[row, column] - 0.2 * water) / 0.8
    assert top_mm * np.abs(bar[6, :, :3] - colour).sum(1).argmin() / bar.shape[1] == pytest.approx(30, abs=1)


def test_grid_lines_are_carried_as_the_moving_scan_is(browser, marked, tmp_path):
    """Near the marker the moving scan is pulled 30 mm to the left, and elsewhere not at all."""
    show(browser, marked, tmp_path / "report.html")
    go_to_marker(browser)
    places_mm = browser.execute_script("""
        const plane = content.planes[0], {shape: [, lines, points], step, codes} = plane.lines[0];
        return [0.5 - 40 / plane.sizeMm[1], 0.8].map((down) => Array.from({length: lines}, (_, line) =>
            codes[(slices[0] * lines + line) * points + Math.round(down * plane.shape[1] / step)]
            / content.lineUnits * plane.sizeMm[0]));""")
    near, far = np.array(places_mm)
    assert np.diff(far[3:-3]) == pytest.approx(20, abs=0.1)
    assert (near - far).max() == pytest.approx(30, abs=0.1) and (near - far).min() > -0.1


def test_every_control_changes_the_picture_with_no_error_or_request_on_a_laptop(browser, result, tmp_path):
    result.save(tmp_path, report=True)
    show(browser, (tmp_path / "report.html").read_text(encoding="utf-8"), tmp_path / "report.html")
    seen = []

    def look():
        seen.append(browser.execute_script("return [1, 4, 7].map((i) => all('canvas')[i].toDataURL()).join()"))

    for control in browser.find_elements("css selector", "[type=radio]:not(:checked) + span"):
        control.click()
        look()
    browser.find_element("css selector", "input[data-plane='1']").send_keys("\ue011")  # Home.
    look()
    browser.find_element("css selector", "canvas").click()
    look()
    assert len(seen) == 14 and all(a != b for a, b in pairwise(seen))
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_names_stay_text(browser, result, record, tmp_path):
    named = record | {"failure": HOSTILE, "settings": record["settings"] | {"preset": HOSTILE}}
    scans = result.estimate.fixed, result.estimate.moving
    measured = Measured(structures={HOSTILE: {"dice": 90, "msd_mm": 1}})
    stages = dict.fromkeys([HOSTILE, "other"], result.estimate.fixed.body)
    show(browser, render(named, result.field, *scans, stages, measured, HOSTILE), tmp_path / "report.html")
    assert browser.title == f"Registration report: {HOSTILE}" and not browser.find_elements("css selector", "img")
    assert browser.find_element("css selector", "body").text.count(HOSTILE) == 5
