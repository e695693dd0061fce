import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from numpy.testing import assert_allclose

import zsr_dask as zsr
from zsr_dask.report.model_plots import cliques

# Relative MSE at five stations in Asturias, from "Direct side information learning for zero-shot
# regression".
ASTURIAS = pd.DataFrame(
    [
        [86.11, 117.49, 81.07, 76.52, 76.43, 71.70],
        [90.86, 100.42, 91.17, 88.95, 87.15, 86.64],
        [96.20, 98.71, 93.84, 90.28, 91.68, 89.45],
        [95.01, 100.95, 95.53, 92.19, 93.49, 92.87],
        [90.08, 100.11, 99.27, 98.48, 90.22, 85.36],
        [68.91, 100.50, 69.83, 68.10, 90.50, 76.79],
    ],
    ["NO2", "PST", "NO", "SO2", "CO", "O3"],
    ["BL_L", "BL_Q", "SR_E", "SR_M", "MPLC", "DSIL"],
)
AWKWARD = ["=1+1", "a|b\nc", r"$\bad{$ 50% & _x_", "<b>*[y](z)*"]


def awkward():
    return zsr.Comparison(pd.DataFrame(ASTURIAS.values[:4, :4], AWKWARD, AWKWARD))


def test_the_papers_mean_ranks():
    result = zsr.Comparison(ASTURIAS)
    assert_allclose(result.mean_ranks, [3.67, 6.00, 4.33, 2.33, 3.00, 1.67], atol=0.005)
    assert result.best == "DSIL"
    by_formula = 12 * 6 / (6 * 7) * ((result.mean_ranks**2).sum() - 6 * 7**2 / 4)
    assert result.friedman.statistic == pytest.approx(by_formula)
    assert result.friedman.pvalue < 0.01


@pytest.mark.parametrize(
    ("k", "n", "printed"),
    [(3, 12, 0.95), (3, 24, 0.67), (4, 12, 1.35), (4, 24, 0.95), (6, 6, 3.07)],
)
def test_the_papers_critical_differences(k, n, printed):
    assert 0 <= zsr.Comparison(np.ones((n, k))).critical_difference() - printed < 0.01


def test_ties_two_models_and_missing_scores():
    table = pd.DataFrame({"a": [1, 1, 1, 2 + 1e-13, np.nan], "b": [2, 2, 2, 2, 1]})
    result = zsr.Comparison(table)
    assert result.mean_ranks.tolist() == [1.125, 1.875]
    assert result.friedman.statistic == pytest.approx((3 - 0) ** 2 / 3)
    assert result.critical_difference() == pytest.approx(1.96 / np.sqrt(4), abs=1e-3)
    assert "nan" in repr(result)
    assert zsr.Comparison(np.ones((3, 3))).friedman == (0, 1)


def test_one_problem_is_ranked_but_not_tested():
    result = zsr.Comparison(ASTURIAS[:1])
    assert "DSIL ranks best. The rank tests need" in repr(result)
    with pytest.raises(ValueError, match="at least two"):
        result.plot()
    with pytest.raises(ValueError, match="alpha"):
        result.critical_difference(95)


@given(st.lists(st.integers(0, 30), min_size=2, max_size=8), st.integers(1, 20))
def test_bars_join_exactly_the_pairs_within_the_difference(ranks, difference):
    ranks = np.sort(ranks)
    bars = cliques(ranks, difference)
    for i, j in zip(*np.triu_indices(len(ranks), 1), strict=True):
        assert any(a <= i and j <= b for a, b in bars) == (ranks[j] - ranks[i] < difference)


def test_csv_keeps_names_as_text_and_every_digit(tmp_path):
    awkward().to_csv(tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table["model"][:4].tolist() == ["'=1+1", *AWKWARD[1:]]
    assert table["problem"][0] == "'=1+1"
    assert_allclose(table["relative_mse"], ASTURIAS.values[:4, :4].ravel(), rtol=1e-15)


def test_markdown_renders_names_as_they_are():
    tokens = MarkdownIt().enable("table").parse(awkward().to_markdown())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[1:5]] == [
        [("text", name.replace("\n", " "))] for name in AWKWARD
    ]
    assert "| SO2 | 95.01 (4) | 100.95 (6) | 95.53 (5) | **92.19 (1)** |" in (
        zsr.Comparison(ASTURIAS).to_markdown()
    )


def test_latex_escapes_names():
    assert awkward().to_latex().splitlines()[2] == (
        r" & =1+1 & a\textbar{}b c & \$\textbackslash{}bad\{\$ 50\% \& \_x\_ & "
        r"\textless{}b\textgreater{}{*}{[}y](z){*} \\"
    )


def test_the_diagram_draws_names_as_text_inside_the_figure():
    figure = awkward().plot()
    figure.savefig(io.BytesIO(), format="png")
    texts = figure.axes[0].texts
    assert f"{AWKWARD[2]} (2.50)" in [text.get_text() for text in texts]
    for text in texts:
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())
