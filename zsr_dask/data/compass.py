"""Wind directions, from compass points or numbers to degrees."""

import numpy as np
import pandas as pd

_NAMES = "N NNE NE ENE E ESE SE SSE S SSW SW WSW W WNW NW NNW"
POINTS = {name: 22.5 * position for position, name in enumerate(_NAMES.split())}
NO_DIRECTION = {"", "C", "CALM", "CV", "VAR", "VARIABLE", "VRB"}


def to_degrees(values: np.ndarray) -> np.ndarray:
    """Degrees clockwise from north. A gap, a calm and a variable wind give NaN.

    >>> to_degrees(np.array(["N", " wsw", "calm", 10], dtype=object)).tolist()
    [0.0, 247.5, nan, 10.0]
    """
    values = np.asarray(values)
    if values.dtype.kind in "fiu":
        return values if values.dtype.kind == "f" else values.astype(float)
    codes, distinct = pd.factorize(values.ravel().astype(object, copy=False))
    # A missing value has the code -1, which picks the NaN at the end.
    return np.array([*map(_degrees, distinct), np.nan])[codes].reshape(values.shape)


def _degrees(value: object) -> float:
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip().upper()
    if text in NO_DIRECTION:
        return np.nan
    try:
        return POINTS[text] if text in POINTS else float(text)
    except ValueError:
        raise ValueError(
            f"{str(value)!r} is not a wind direction. Use degrees, or the 16 compass points "
            "N, NNE, NE and so on."
        ) from None
