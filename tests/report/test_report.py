import os
import shutil

import cv2
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from pad.report.differences import d_statistic
from pad.report.render.text_table import TextTable, percent
from tests.support import TINY, rows_of, saved, train_tiny

HOSTILE = "<script>document.title='ran'</script>"


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="chromium is not installed")
def test_the_page_loads_offline_and_users_text_stays_text(mwir_manifest, tmp_path):
    rows = rows_of(mwir_manifest).replace(
        {"attack_type": {"silicone_mask": HOSTILE}, "participant": {"sim0-01": HOSTILE}}
    )
    manifest = saved(rows.replace("warmed", r"$\nonsense$"), tmp_path / "m.csv")
    run = train_tiny("mwir", manifest, tmp_path / "run", "run.report=true")
    assert {path.stem for path in run.folder.glob("figures/*.pdf")} >= {
        "det",
        "roc",
        "precision-recall",
        "d",
        "block-maps",
    }
    url, problems = (run.folder / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: request.url == url or problems.append(request.url))
        for event in ("console", "pageerror"):
            page.on(event, lambda message: problems.append(message))
        page.goto(url)
        assert page.title() == "Run run"
        assert HOSTILE in page.inner_text("body")
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 10
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert problems == []


def test_faces_appear_only_on_request(nir_run, cli, tmp_path):
    folder = shutil.copytree(nir_run.folder, tmp_path / "run")
    cli("report", folder, "--gallery")
    assert "data:image/png" in (folder / "report.html").read_text()
    cli("report", folder)
    page = (folder / "report.html").read_text()
    assert "data:image/png" not in page
    assert f"<b>{100 * nir_run.result['test']['acer']:.1f}%</b>" in page


def test_formulas_stay_text_in_a_spreadsheet():
    assert TextTable("", ["=1+1", "@a"], [["-0.5", "-a"]]).csv() == "'=1+1,'@a\n-0.5,'-a\n"


def test_a_rare_error_is_not_shown_as_none():
    assert [percent(rate) for rate in (0, 0.0002, None)] == ["0.0", "0.020", "n/a"]


def test_d_is_the_difference_of_variances_for_each_person():
    rows = [("a", "bona_fide", 10, 5), ("a", "attack", 30, 1), ("a", "attack", 50, 3), ("b", "attack", 9, 9)]
    samples = pd.DataFrame(rows, columns=["participant", "label", "variance_dolp", "variance_s0"])
    assert d_statistic(samples, None).to_dict("index") == {("all", "a"): {"DoLP": 30, "S0": 3}}


@pytest.mark.parametrize(("command", "recipe"), [("preview", "nir"), ("preview", "mwir"), ("difference", "mwir")])
def test_pictures_are_drawn(command, recipe, request, cli, tmp_path):
    cli(
        command,
        recipe,
        *TINY[recipe],
        f"data.manifest={request.getfixturevalue(f'{recipe}_manifest')}",
        "-o",
        tmp_path / "a.png",
    )
    assert cv2.imread(str(tmp_path / "a.png")).std() > 15
