import re
import subprocess
import sys
import warnings
from base64 import b64decode
from html import unescape
from xml.etree import ElementTree

import fsspec
import matplotlib
import numpy as np
import pandas as pd
import pytest

import zsr_dask as zsr
from tests.networks import no2_problem
from tests.report.browser import chromium, visit
from zsr_dask.report import style
from zsr_dask.report.page import Plot, Section, render
from zsr_dask.report.sections import headline

pytest_plugins = ["tests.s3_server"]

NAMES = ['<b>&"x"', "$x$", "{{ 1 / 0 }}", "东四", "</style><script>alert(1)</script>" + "x" * 80]
MODEL = zsr.DSIL(loss="squared", side_scale=1.0)


def plot_texts(page):
    pictures = map(b64decode, re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page))
    return {text for svg in pictures for text in ElementTree.fromstring(svg).itertext()}


def report_of(result, folder):
    result.report(folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def written(small_network, tmp_path_factory):
    data = small_network.isel(target=slice(len(NAMES))).assign_coords(target=NAMES)
    data["NO2"] = data.NO2.assign_attrs(units="$<i>$")
    data.encoding["source"] = "s3://KEY:SECRET@bucket/air.zarr?token=SECRET"
    result = zsr.cross_validate(MODEL, no2_problem(data), {"side_scale": [0, 0.1, 1]})
    folder = tmp_path_factory.mktemp("report")
    # A user's own settings must not reach the page.
    with matplotlib.rc_context({"text.usetex": True}), warnings.catch_warnings(action="error"):
        return result, folder / "report.html", report_of(result, folder)


@pytest.mark.system
def test_chromium_shows_it_without_errors_or_requests(written):
    _, path, _ = written
    with chromium() as browser:
        for width in 1200, 360:
            assert visit(browser, path, width) == ([], [path.as_uri()])
            run = browser.execute_script
            assert run("return document.documentElement.scrollWidth") <= width
            assert run("return [...document.images].every(image => image.naturalWidth > 0)")
            assert run("return document.querySelectorAll('b, i, script').length") == 0
        cells = run("return [...document.querySelectorAll('tbody th')].map(th => th.textContent)")
    assert set(NAMES) <= set(cells)


def test_names_stay_text_in_plots(written):
    assert {*NAMES[:4], "Observed NO2 ($<i>$)"} <= plot_texts(written[2])


@pytest.mark.system
def test_a_phone_shows_the_opening_map_on_its_first_screen(written, tmp_path):
    words, plot = "Some words that fill a line or two. " * 3, Plot("Map", "", lambda ax: None, 4.4)
    opening = Section("In brief", words, (), [("1", words)] * 4, [plot], (), (), [words] * 3, True)
    chapters = dict.fromkeys(["NO2", "PM10"], (opening, *[Section("A later section")] * 6))
    page = render(chapters, "Assessment", words, [], written[0]._record, style.picture)
    (path := tmp_path / "report.html").write_text(page, "utf-8")
    with chromium() as browser:
        visit(browser, path, 390)
        assert (
            browser.execute_script("return document.images[0].getBoundingClientRect().bottom") < 750
        )


def test_long_names_are_whole_in_plots_and_do_not_overlap():
    names = [
        f"Kensington and Chelsea, Cromwell Road, outside number {n} on the north side"
        for n in range(12)
    ]
    drawn = []

    def draw(ax):
        style.ranked(ax, pd.Series(range(12), names), "Error")
        drawn.extend(ax.get_yticklabels())

    style.picture(Plot("", "", draw))
    assert [label.get_text().replace("\n", " ") for label in drawn] == names
    boxes = [label.get_window_extent() for label in drawn]
    assert all(box.x0 >= 0 and box.count_overlaps(boxes) == 1 for box in boxes)


def test_it_states_the_scores_and_settings_but_no_secret(written):
    result, _, page = written
    for expected in [
        "the model beats a constant",
        f"{result.relative_mse:.3g}%",
        f"<td>{result.scores('day').r['overall']:.3f}</td>",
        "DSIL(loss='squared', side_scale=1.0)",
        "{'side_scale': [0, 0.1, 1]}",
        "ZeroShotKFold(n_splits=3",
        f"numpy {np.__version__}",
        "s3://bucket/air.zarr<",
    ]:
        assert expected in unescape(page)
    assert "SECRET" not in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stations", [3, 1000])
def test_a_plain_index_with_no_grid_and_no_coordinates(stations, tmp_path):
    rng = np.random.default_rng(0)
    x, s = rng.normal(size=(12, 1)), rng.normal(size=(stations, 1))
    problem = zsr.Problem.from_arrays(x, s, s * x.T + rng.normal(size=(stations, 12)))
    page = report_of(zsr.cross_validate(MODEL, problem), tmp_path)
    assert "ranked instead of mapped" in page
    assert "Nothing was tuned" in page
    assert f'<th scope="row">{stations - 1}</th>' in page
    assert len(page) < 1_000_000


def test_a_search_reports_its_tuning_to_s3(s3, small_network):
    found = zsr.search(MODEL, no2_problem(small_network), {"C": [1e-9, 1]})
    found.report(url := s3.url("search.html"))
    with fsspec.open(url, "rt", encoding="utf-8") as file:
        assert "The search chose C=1." in file.read()


def test_a_failure_leaves_the_old_report(written, tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(ValueError, match="Did you mean 'lon'"):
        written[0].report(path, coordinates=("lom", "lat"))
    with pytest.raises(ValueError, match="level must be"):
        written[0].report(path, level=90)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("model", "ending"),
    [
        ([50, 50, 50], "beats a constant and a model that ignores the site description."),
        ([40, 40, 61], "beats a constant. It is not clearly different from a model that"),
        ([59.9, 59.9, 59.9], "beats a constant. It is not clearly different from a model that"),
        ([70, 70, 70], "beats a constant. It loses to a model that"),
        ([900, 900, 900], "the model loses to a constant and a model that"),
        ([np.nan, np.inf, 1], "the model is not clearly different from a constant"),
    ],
)
def test_the_verdict_claims_no_more_than_the_folds_show(model, ending):
    table = pd.DataFrame({"This model": model, "Constant": 100, "No site description": 60})
    assert ending in headline(table)


@pytest.mark.system
def test_importing_the_package_does_not_import_matplotlib():
    check = "import sys, zsr_dask; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
