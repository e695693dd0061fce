"""The regular time axis that holds every stamp, and the stamps that would spoil it."""

import numpy as np

from zsr_dask.io.store.schema import DAY, HOUR, MAX_STEPS, spell, to_utc, to_wall, usual_step

_MAX_GAP_YEARS = 10


class StrayStampError(ValueError):
    """A stamp does not belong with the rest. The caller knows which line it came from."""

    def __init__(self, message: str, stamp: int) -> None:
        super().__init__(f"{spell(stamp)} {message}")
        self.stamp = stamp


def merge_stamps(*parts: np.ndarray) -> np.ndarray:
    """Their sorted union. A stable sort merges sorted runs in linear time."""
    both = np.sort(np.concatenate(parts), kind="stable")
    return both[np.diff(both, prepend=both[:1] - 1) > 0]


def period_starts(stamps: np.ndarray, step: int, zone: str) -> np.ndarray:
    """The start of each stamp's period. Days are local, and shorter periods keep standard time."""
    if step == DAY:
        return to_utc(to_wall(stamps, zone) // DAY * DAY, zone, skipped="shift_forward")
    seasons = np.array(["2020-01-01", "2020-07-01"], "M8[s]").astype(np.int64)
    offset = (to_wall(seasons, zone) - seasons).min()
    return (stamps + offset) // step * step - offset


def time_axis(new: np.ndarray, stored: np.ndarray, step: int | None, zone: str) -> np.ndarray:
    """The coarsest regular axis through all the stamps, however they were split into appends."""
    stamps = merge_stamps(stored, new)
    if len(stamps) < 2:
        return stamps
    gaps = np.diff(stamps)
    _check_isolated(stamps, gaps, new)
    finest = int(np.gcd.reduce(gaps, initial=step or DAY))
    if finest < DAY and gaps.min() >= DAY - HOUR:
        # Local days are 23 or 25 hours long when the clocks change.
        wall = to_wall(stamps, zone)
        days = np.arange(wall[0] // DAY, wall[-1] // DAY + 1) * DAY + (wall % DAY).min()
        days = to_utc(days, zone, skipped="shift_forward")
        if np.isin(stamps, days).all():
            return days
    if finest % HOUR and finest != step and np.mean(gaps == finest) < 0.25:
        usual = usual_step(stamps) or HOUR
        usual = HOUR if HOUR % usual else usual
        phases, counts = np.unique((stored if len(stored) else new) % usual, return_counts=True)
        strays = new[new % usual != phases[counts.argmax()]]
        raise StrayStampError(
            "is out of step with the other times, "
            f"which are mostly {usual / 60:g} minutes apart. Correct it, or pass step='1h' to "
            "average the readings within each hour.",
            (strays if len(strays) else new)[0],
        )
    if (steps := (stamps[-1] - stamps[0]) // finest + 1) > MAX_STEPS:
        raise ValueError(
            f"From {spell(stamps[0])} to {spell(stamps[-1])} there are {steps:,} steps of "
            f"{finest} seconds, and a store holds {MAX_STEPS:,}. Average them with step='1h'."
        )
    return np.arange(stamps[0], stamps[-1] + 1, finest)


def _check_isolated(stamps: np.ndarray, gaps: np.ndarray, new: np.ndarray) -> None:
    """Refuse a day or two of new stamps that lie a decade from all the others."""
    cuts = np.flatnonzero(gaps > _MAX_GAP_YEARS * 365 * DAY) + 1
    if not len(cuts):
        return
    for island in sorted(np.split(stamps, cuts), key=len):
        if island[-1] - island[0] <= 2 * DAY and np.isin(island, new).all():
            raise StrayStampError(
                f"is over {_MAX_GAP_YEARS} years from the other times. Is the year mistyped?",
                island[0],
            )
