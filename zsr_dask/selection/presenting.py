"""What every result can do: save itself, write its report, and show itself in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._archive import PathLike, write_archive, write_whole
from zsr_dask._checks import check_level
from zsr_dask.data.periods import Thresholds, limits_of
from zsr_dask.selection.saving import KIND

LEVEL = 0.9
# These classes keep a notebook from reading $…$ in a name as mathematics.
NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"
NETWORK_NOTE = (
    "Network readings are on: predictions use what other stations read in the same hour, which "
    "is an easier setting than weather and site description alone."
)


class Result(ABC):
    def save(self, path: PathLike, *, client: Client | None = None) -> None:
        """Write the result to a file or URL, as JSON and arrays. `load_result` reads it.

        The data is read once, for the digests by which it is known again. scikit-learn models
        are left out, and what the report shows of them is worked out and kept instead.
        """
        write_archive(path, KIND, self._content(client))

    def report(
        self,
        path: PathLike,
        *,
        level: float = LEVEL,
        coordinates: Sequence[str] | None = None,
        new_sites: xr.Dataset | None = None,
        threshold: Thresholds = None,
        period: str = "hour",
        client: Client | None = None,
    ) -> None:
        """Write one self-contained HTML page to a file or URL.

        Parameters
        ----------
        level : float
            The share of readings that the prediction intervals should cover.
        coordinates : two names of variables over `target`, for the map
            By default lon and lat, longitude and latitude, or easting and northing.
        new_sites : the features and side information of sites to `diagnose`, in a section
        threshold, period : limits whose exceedances get a section, as in `exceedance_scores`
            One threshold or a list. With several outputs, a dict of those by the output's name.
        client : the cluster; by default the current client, or else this process
        """
        check_level(level)
        outputs = [str(result._setup.record.inputs.y) for result in self._chapters()]
        limits = limits_of(outputs, threshold, period)
        page = self._page(level, coordinates, client, new_sites, limits)
        write_whole(path, page.encode(errors="replace"))

    def _page(self, *options: Any) -> str:
        from zsr_dask.report.page import Options, render

        return render(self._chapters(), Options(*options))

    def _chapters(self) -> Sequence[Any]:
        """The single-output results that the report covers."""
        return [self]

    @abstractmethod
    def _content(self, client: Client | None) -> dict[str, Any]:
        """What its file holds."""


def informative(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns of remarks that hold none."""
    remarks = [name for name in ("error", "on_edge", "unseen_categories") if name in table]
    return table.drop(columns=[name for name in remarks if not table[name].any()])


def terminal_text(table: pd.DataFrame, max_rows: int | None = None) -> str:
    """Pandas would fit a table to the terminal by hiding its middle columns: the scores."""
    sizes = ["train_targets", "train_rows", "dropped_rows"]
    shown = informative(table).drop(columns=sizes, errors="ignore")
    return shown.to_string(index=False, max_rows=max_rows, float_format="{:.4g}".format)


def notebook_html(headline: str, network: bool, tables: Mapping[str, pd.DataFrame]) -> str:
    """The first table is shown, and the others unfold."""
    parts = [f"<p><strong>{escape(headline)}</strong></p>", f"<p>{NETWORK_NOTE}</p>" * network]
    for number, (title, table) in enumerate(tables.items()):
        body = table.to_html(max_rows=60, float_format="{:.4g}".format, na_rep="", border=0)
        summary = f"<summary>{escape(title)}</summary>"
        parts.append(f"<details{' open' * (number == 0)}>{summary}{body}</details>")
    return f'<div class="{NO_MATHEMATICS}">{"".join(parts)}</div>'
