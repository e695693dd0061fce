"""Cross-validating several models on several problems, all on the same folds."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from inspect import signature
from typing import Any

import pandas as pd
from distributed import Client

from zsr_dask._archive import PathLike
from zsr_dask._checks import listing, unknown_name, warn
from zsr_dask.cluster.checkpoint import Checkpoint, digest
from zsr_dask.cluster.executor import open_executor, progress_bar
from zsr_dask.data.loading import fingerprint
from zsr_dask.data.problem import Problem
from zsr_dask.evaluation.comparison import Comparison
from zsr_dask.evaluation.validation import cross_validate
from zsr_dask.models.auto import AutoDSIL
from zsr_dask.models.conditional import ConditionalDSIL
from zsr_dask.models.dsil import DSIL
from zsr_dask.models.idw import IDW
from zsr_dask.models.wrapper import SklearnRegressor, as_estimator
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.folds import Splitter, ZeroShotKFold, check_splitter
from zsr_dask.training.search import GridSpec, SearchStrategy, parameter_names

logger = logging.getLogger(__name__)

Entry = tuple[Estimator, GridSpec]


def compare(
    models: Mapping[str, Any] | Iterable[Any],
    problems: Mapping[str, Problem] | Iterable[Problem] | Problem,
    grid: GridSpec = None,
    cv: Splitter | None = None,
    inner_cv: Splitter | None = None,
    client: Client | None = None,
    *,
    borrow_weather: bool | Sequence[str] = False,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Comparison:
    """Run `cross_validate` for every model on every problem, and rank the models.

    Parameters
    ----------
    models : dict by name, or list
        Models of this package or scikit-learn regressors. `paper_models()` gives the paper's six.
        A pair `(model, grid)` has a grid of its own.
    problems : dict by name, list, or one `Problem`
    grid : dict of lists, a list of those, or None
        Each model without its own grid is tuned on those of these parameters that it has. Options
        that change a method's form, such as `kernel_x` or `output_transform`, go to the DSIL models
        alone if there are any, so that the rivals stay the methods that they are named as.
    checkpoint : a folder or s3:// URL
        It keeps each model's work on each problem, so a later call may add or change some.
    cv, inner_cv, client, borrow_weather, progress : as for `cross_validate`

    Returns
    -------
    A `Comparison`, with each model's relative MSE and rank on each problem.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.artificial_problem("R", 12, 2, n_instances=30, n_features=2)
    >>> models = zsr.paper_models(loss="squared")
    >>> compare({name: models[name] for name in ("BL_L", "DSIL")}, problem, progress=False).best
    'DSIL'
    """
    check_splitter("cv", cv)
    check_splitter("inner_cv", inner_cv)
    entries = _entries(_by_name("model", models, _model_name), grid)
    named = _by_name("problem", problems, _problem_name)
    # Making every problem's folds now finds a bad one before the long work.
    folds = {name: _folds(name, problem, cv or ZeroShotKFold()) for name, problem in named.items()}
    inner = inner_cv and digest(repr(inner_cv), *vars(inner_cv).values())
    done = None if checkpoint is None else Checkpoint(checkpoint, {"command": ["compare"]})

    def validate(problem: Problem, data: str, model: Estimator, own: GridSpec) -> pd.DataFrame:
        points = SearchStrategy(model, own)
        key = digest(data, inner, [candidate._identity() for candidate in points.models])
        key = digest(key, repr(borrow_weather)) if borrow_weather else key
        if not (text := done and done.get(f"scores-{key}")):
            folder = checkpoint and f"{os.fspath(checkpoint).rstrip('/')}/fits-{key}"
            result = cross_validate(
                model,
                problem,
                own,
                cv,
                inner_cv,
                client,
                borrow_weather=borrow_weather,
                checkpoint=folder,
                progress=False,
            )
            # A grid's value may be any object, such as a step of a pipeline.
            text = json.dumps(result.folds.to_dict("list"), default=str)
            if done:
                done.put(f"scores-{key}", text)
        return pd.DataFrame(json.loads(text))

    tables = {}
    with progress_bar("Comparing", len(named) * len(entries), progress) as advance:
        for name, problem in named.items():
            with open_executor(client) as executor:
                content = done and fingerprint(problem, executor)
            data = digest(content, problem._inputs.identity(), folds[name])
            for label, entry in entries.items():
                logger.info("Cross-validating %s on %s.", label, name)
                tables[name, label] = _told(f"{label} on {name}", validate, problem, data, *entry)
                advance(1)
    return _comparison(tables, list(named), list(entries))


def _comparison(
    tables: dict[tuple[str, str], pd.DataFrame], problems: list[str], models: list[str]
) -> Comparison:
    folds = pd.concat(tables, names=["problem", "model", "fold"]).reset_index()
    if (on_edge := folds["on_edge"] != "").any():
        warn(
            f"In {on_edge.sum()} of {len(folds)} folds, of "
            f"{listing(folds['model'][on_edge].unique())}, the best point is on the grid's edge. "
            "A wider grid may do better."
        )
    means = [[tables[p, m]["relative_mse"].mean(skipna=False) for m in models] for p in problems]
    return Comparison(pd.DataFrame(means, problems, models), folds)


def _told(where: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, adding to its error and its warnings which comparison they are about."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".* on the grid's edge")
        try:
            result = function(*args)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
    for message, category in dict.fromkeys((str(one.message), one.category) for one in caught):
        warn(f"{where}: {message}", category)
    return result


def _by_name(kind: str, items: Any, name_of: Callable[[Any], str]) -> dict[str, Any]:
    if isinstance(items, Mapping):
        named = {str(name): item for name, item in items.items()}
        if len(named) < len(items):
            raise ValueError(f"Two {kind}s have one name: {listing(items)}.")
    else:
        single = hasattr(items, "fit") or isinstance(items, str) or not isinstance(items, Iterable)
        listed = [items] if single else list(items)
        names = [name_of(item) for item in listed]
        named = {
            name if names.count(name) == 1 else f"{name} #{number}": item
            for number, (name, item) in enumerate(zip(names, listed, strict=True), 1)
        }
    if not named:
        raise ValueError(f"There is no {kind} to compare.")
    return named


def _model_name(entry: Any) -> str:
    model = as_estimator(entry[0] if isinstance(entry, tuple) and entry else entry)
    shown = model.estimator if isinstance(model, SklearnRegressor) and model.use_side else model
    return " ".join(repr(shown).split()).removesuffix("()")


def _problem_name(problem: Any) -> str:
    return str(problem._inputs.y) if isinstance(problem, Problem) else ""


def _folds(name: str, problem: Problem, cv: Splitter) -> str:
    """A digest of the problem's folds."""
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not a {type(problem).__name__}.")
    if problem._inputs.y is None:
        raise ValueError(f"The problem {name!r} has no output to learn from. Give it a y.")
    folds = _told(name, cv.split, problem)
    return digest(repr(cv), *(part for fold in folds for part in vars(fold).values()))


def _entries(models: dict[str, Any], shared: GridSpec) -> dict[str, Entry]:
    """Each model with the grid that applies to it, checked."""
    parts = [shared] if isinstance(shared, Mapping) else list(shared or [])
    entries: dict[str, Entry] = {}
    known: set[str] = set()
    sharing = [as_estimator(entry) for entry in models.values() if not _is_pair(entry)]
    for name, entry in models.items():
        model = as_estimator(entry[0] if (paired := _is_pair(entry)) else entry)
        known.update(parameter_names(model))
        own = shared_parameters(model, sharing)
        narrowed: list[Mapping[str, Any]] = [
            {key: values for key, values in part.items() if key in own} for part in parts
        ]
        entries[name] = model, entry[1] if paired else [part for part in narrowed if part] or None
        _told(name, SearchStrategy, *entries[name])
        if not paired and (lost := _set_by_hand(model) & {own[k] for p in narrowed for k in p}):
            warn(
                f"The grid replaces the {listing(sorted(lost))} that {name} was given. To keep it, "
                "pair the model with a grid of its own."
            )
    for key in (key for part in parts for key in part if key not in known):
        raise unknown_name("parameter", key, sorted(known))
    return entries


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2


def shared_parameters(model: Estimator, models: Iterable[Estimator]) -> dict[str, str]:
    """The `parameter_names` of one of these models that settings common to all of them may set.

    >>> from zsr_dask import MPLC
    >>> ["kernel_x" in shared_parameters(MPLC(), others) for others in ([DSIL()], [])]
    [False, True]
    """
    names, family = parameter_names(model), DSIL | AutoDSIL | ConditionalDSIL
    if isinstance(model, family | IDW) or not any(isinstance(one, family) for one in models):
        return names
    options = {option.name for option in fields(Estimator)}
    return {name: full for name, full in names.items() if full not in options}


def _set_by_hand(model: Estimator) -> set[str]:
    """The parameters that differ from their defaults, and from what `paper_models` sets."""
    defaults, params = signature(type(model)).parameters, model.get_params(deep=False)
    changed = {name: value for name, value in params.items() if value != defaults[name].default}
    return {name for name, value in changed.items() if (name, value) != ("side_scale", 1)}
