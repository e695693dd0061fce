"""The European Environment Agency's table of stations, with a row for each instrument and year."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._checks import listing
from zsr_dask.io.ingest.files import Request, Source, expand, reading, tables
from zsr_dask.io.ingest.numbers import NumberReader
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Block, Sheet, distinct, fold, labels
from zsr_dask.io.ingest.sites import Fact, facts_in
from zsr_dask.io.ingest.summary import Tally

STATION, POINT = "Air Quality Station EoI Code", "Sampling Point Id"
# Of its seventy or so columns, most describe an instrument. These describe the place.
_PLACE = ["Longitude", "Latitude", "Altitude"]
_PLACE += ["Air Quality Station Type", "Air Quality Station Area"]


class StationTable:
    """Describes the stations that have readings, each as it was in its latest year."""

    def __init__(self, sources: list[Source], request: Request, options: Options, tally: Tally):
        self._sources, self._request, self._options, self._tally = sources, request, options, tally

    @classmethod
    def recognise(cls, sites: Any, options: Options, tally: Tally) -> "StationTable | None":
        """The table that `sites` names, or None if that is a site table of another kind."""
        request, sources = Request([[STATION, POINT]], options.encoding, ""), expand(sites)
        with suppress(ValueError), reading(sources[0]):
            for sheet in tables(sources[0], request, Tally()):
                if sheet.find_all(STATION) and sheet.find_all(POINT):
                    return cls(sources, request, options, tally)
        return None

    def describe(self, stations: Iterable[str]) -> tuple[list[str], list[Fact]]:
        """Which of these stations the table lists, and what it says of them."""
        wanted = {fold(name): name for name in stations}
        rows: dict[str, list[tuple[float, list[Fact]]]] = {}
        for source in self._sources:
            with reading(source):
                for sheet in tables(source, self._request, self._tally):
                    for station, year, facts in self._rows(sheet, wanted):
                        rows.setdefault(station, []).append((year, facts))
        chosen, disputed = [], []
        for station, versions in rows.items():
            last_year = max(year for year, _ in versions)
            latest = [facts for year, facts in versions if year == last_year]
            wordings = [tuple((fact.name, fold(fact.text)) for fact in facts) for facts in latest]
            votes = Counter(wordings)
            chosen += latest[wordings.index(votes.most_common(1)[0][0])]
            if len(votes) > 1:
                disputed.append(station)
        if disputed:
            self._tally.warn(
                "instruments",
                f"The station table describes the instruments at {listing(disputed)} differently. "
                "What it says of most of them was kept.",
            )
        return list(rows), chosen

    def _rows(
        self, sheet: Sheet, wanted: dict[str, str]
    ) -> Iterable[tuple[str, float, list[Fact]]]:
        """The station, the year and the facts of each row that is about a wanted station."""
        picked = (sheet.find(name) for name in self._options.side or _PLACE)
        columns = {at: sheet.names[at] for at in picked if at is not None}
        numbers, year = NumberReader(sheet, self._options, self._tally), sheet.find("Year")
        for whole in sheet.blocks():
            for stations in self._names(sheet, whole, wanted):
                block, names = whole.where(stations != ""), stations[stations != ""].tolist()
                if not names:
                    continue
                years = np.zeros(len(names))
                if year is not None:
                    years = np.nan_to_num(numbers.read(block, [year])[year].values)
                facts: list[list[Fact]] = [[] for _ in names]
                rows = list(map(str, range(len(names))))
                for fact in facts_in(sheet, block, rows, columns, numbers):
                    facts[int(fact.target)].append(fact._replace(target=names[int(fact.target)]))
                yield from zip(names, years.tolist(), facts, strict=True)

    def _names(self, sheet: Sheet, block: Block, wanted: dict[str, str]) -> list[np.ndarray]:
        """Each row's station as the readings may name it: by its code, or by its sampling point.

        A name is empty where no readings go by it.
        """
        codes, names = labels([block.columns[sheet.column(STATION)]])
        stations = pd.Series(np.array(names, object)[codes])
        codes, names = distinct(block.columns[sheet.column(POINT)])
        # The readings put the country before the sampling point.
        points = stations.str[:2] + "/" + np.array(names, object)[codes]
        by_code = np.array([wanted.get(fold(name), "") for name in stations], object)
        by_point = np.array(
            [wanted.get(fold(self._options.station_name(point)), "") for point in points], object
        )
        return [by_code, np.where(by_point == by_code, "", by_point)]
