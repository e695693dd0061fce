import re
from pathlib import Path

import pandas as pd

from zsr_dask.cli.experiment import read_experiment

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_modelling_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("docs/modelling.md", "python")), names)
    assert names["result"].relative_mse < 100
    assert pd.read_csv("no2.csv").NO2.notna().mean() > 0.99
    Path("no2.toml").write_text(*blocks("docs/modelling.md", "toml"))
    assert read_experiment(Path("no2.toml")).model.loss == "squared"


def test_the_report_page_runs(tmp_path, monkeypatch, unrendered):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/report.md", "python")), {})
    assert "the model beats a constant" in Path("report.html").read_text("utf-8")


def test_the_inference_page_runs():
    names = {}
    exec("\n".join(blocks("docs/inference.md", "python")), names)
    assert names["chance"][0] > 0.3 > names["chance"][1]
    assert abs(names["posterior"].item() - 1.5) < 0.15
    assert names["filled"].notna().all(axis=None)


def test_the_embeddings_page_runs():
    names = {}
    exec("\n".join(blocks("docs/embeddings.md", "python")), names)
    assert names["joint"].pvalue < 0.01
    assert "traffic" in names["kept"]


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
