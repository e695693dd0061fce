"""Run the benchmarks, each in a fresh process, and write their figures and plots."""

import argparse
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks import (
    accuracy,
    assessment,
    beijing,
    embeddings,
    exceedance,
    exposure,
    faults,
    gram,
    joins,
    layers,
    maps,
    memory,
    places,
    prediction,
    release,
    reporting,
    scale,
    siting,
    solvers,
    store,
    tubes,
)
from benchmarks.common import timed
from benchmarks.plots import draw

BENCHMARKS = {
    function.__name__: function
    for function in [
        solvers.libsvm,
        solvers.liblinear,
        solvers.numpy_pass,
        beijing.beijing,
        beijing.grid_search,
        accuracy.beijing_weather,
        accuracy.taiwan_weather,
        accuracy.beijing_readings,
        accuracy.taiwan_readings,
        accuracy.daily_readings,
        accuracy.catchments,
        accuracy.few_stations,
        assessment.annual_means,
        assessment.campaigns,
        assessment.gaps,
        places.tables,
        places.from_layers,
        places.london,
        places.london_later,
        places.flanders,
        tubes.taiwan_tubes,
        tubes.taiwan_tubes_all,
        tubes.london_tubes,
        tubes.seasons,
        tubes.against_a_refit,
        tubes.many_means,
        embeddings.embedding_level,
        embeddings.embedding_hyppo,
        embeddings.embedding_rows,
        embeddings.embedding_matrix,
        embeddings.embedding_planted,
        joins.embedding_joins,
        joins.diagnosis,
        exceedance.exceedance,
        exceedance.exceedance_rows,
        faults.faults,
        faults.faults_national,
        siting.siting,
        siting.redundancy,
        siting.siting_national,
        gram.gram_rounding,
        gram.gram_build,
        gram.gram_stream,
        scale.rows,
        scale.workers,
        scale.rich,
        scale.national,
        scale.automatic,
        scale.automatic_dense,
        memory.least_workers,
        store.store_speed,
        store.store_passes,
        store.store_append,
        store.store_growth,
        store.ingest,
        store.csv,
        store.startup,
        prediction.hourly_predictions,
        release.release,
        release.release_large,
        reporting.reporting,
        reporting.report_cost,
        reporting.leave_one_out,
        reporting.leave_one_out_auto,
        layers.layer_circles,
        layers.layer_cells,
        layers.layer_region,
        layers.layer_people,
        maps.ghent_map,
        maps.london_map,
        maps.london_days,
        maps.map_files,
        *exposure.BENCHMARKS,
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("benchmark-results"),
        help="for figures.json, plots.png and 7 GB of generated stores, which later runs reuse",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    (folder := arguments.folder.resolve()).mkdir(parents=True, exist_ok=True)
    figures = folder / "figures.json"
    results = json.loads(figures.read_text()) if figures.exists() else {}
    for name in arguments.names or BENCHMARKS:
        with ProcessPoolExecutor(
            1, get_context("spawn"), warnings.simplefilter, ["ignore"]
        ) as pool:
            seconds, results[name] = timed(pool.submit(BENCHMARKS[name], folder).result)
        print(f"\n{name}, in {seconds:.0f} s: {BENCHMARKS[name].__doc__}")
        for key, value in results[name].items():
            print(*(value if key == "table" else [f"{key}: {value}"]), sep="\n", flush=True)
        figures.write_text(json.dumps(results, indent=1))
    draw(results, folder / "plots.png")


if __name__ == "__main__":
    main()
