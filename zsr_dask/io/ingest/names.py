"""One spelling for each station, variable and category, whatever the letter case in a file."""

from collections.abc import Iterable

from zsr_dask.io.ingest.sheet import fold


def _key(name: str) -> str:
    return fold(name).removesuffix(".")


class Spellings:
    """The first spelling of a name stands for every later one.

    >>> names = Spellings(["NO2"])
    >>> names.of(" no2"), names.together(["No", "NO"])
    ('NO2', ['No', 'NO'])
    """

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._exact: dict[str, str] = {}
        self._folded: dict[str, str] = {}
        for name in known:
            self._exact[name] = name
            self._folded.setdefault(_key(name), name)

    def of(self, name: str) -> str:
        if name not in self._exact:
            return self._folded.setdefault(_key(name), name)
        return name

    def together(self, names: Iterable[str]) -> list[str]:
        """Spell the names of one header, where two that differ only in case are two things."""
        names = list(names)
        folded = [_key(name) for name in names]
        if len(set(folded)) < len(folded):
            twins = [n for n, key in zip(names, folded, strict=True) if folded.count(key) > 1]
            self._exact |= {name: name for name in twins}
        return [self.of(name) for name in names]
