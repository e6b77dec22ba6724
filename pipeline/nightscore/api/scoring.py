"""`nightscore.load` and `nightscore.score`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nightscore.api.models import TrainedModel, read_report
from nightscore.conversion.importers.levels import LevelOptions
from nightscore.conversion.importers.options import DEFAULT_IMPORT_OPTIONS, ImportOptions
from nightscore.conversion.importers.readers import read_estimator
from nightscore.errors import SettingsError
from nightscore.model.model import Label
from nightscore.model_refs import resolve_models
from nightscore.scoring.batch import BatchScorer, NamedModel
from nightscore.scoring.dataframe import score_dataframe

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def load(
    ref: Any,
    *,
    features: Sequence[str] | None = None,
    missing: float | None = None,
    classes: Sequence[Label] | None = None,
    levels: LevelOptions | None = None,
    offset: str | None = None,
    rounds: Literal["best", "all"] | None = None,
) -> TrainedModel:
    """Return the model that `ref` names: `churn`, `churn@challenger`, `models:/churn/3` or a path.

    `ref` may also be a fitted estimator or pipeline of XGBoost, LightGBM or scikit-learn.
    The other parameters supply what another library's model may not record: the names of its
    `features` in training order, the number that meant a `missing` value, and the labels of its
    `classes`. `levels` maps a categorical column to its levels in training order, or to "codes" if
    it contains the codes. `offset` names the column that was the base margin in training. `rounds`
    selects the rounds up to `best_iteration`, which is the default, or all of them.
    """
    options = ImportOptions(features, missing, classes, levels, offset, rounds)
    named = _load_named_model(ref, options)
    report = ref.report if isinstance(ref, TrainedModel) else {}
    if isinstance(ref, str | PathLike) and named.version is None and Path(named.source).is_file():
        report = read_report(Path(named.source))
    return TrainedModel.from_model(named.model, report)


def score(
    df: DataFrame, refs: Any, *, keys: str | Sequence[str] | None = None, keep_columns: bool = False
) -> DataFrame:
    """Return the `keys` columns of `df` and every model's scores, computed lazily in one pass.

    `refs` is anything that `load` accepts or returns, a list of those, or a mapping from output
    column names to those. Without a mapping, a model object's column is named `score`. Aliases are
    resolved to versions during this call. With `keep_columns`, the result has all columns of `df`
    in place of `keys`.
    """
    if keep_columns:
        keys = df.columns
    elif keys is None:
        raise SettingsError("Pass the identifying columns as `keys`, or set `keep_columns=True`.")
    if isinstance(refs, Mapping):
        models = [replace(_load_named_model(ref), name=name) for name, ref in refs.items()]
    elif isinstance(refs, list | tuple):
        models = [_load_named_model(ref) for ref in refs]
    else:
        models = [_load_named_model(refs)]
    return score_dataframe(df, BatchScorer(models, [keys] if isinstance(keys, str) else keys))


def _load_named_model(ref: Any, options: ImportOptions = DEFAULT_IMPORT_OPTIONS) -> NamedModel:
    if isinstance(ref, str | PathLike):
        return resolve_models([ref if isinstance(ref, str) else Path(ref)], options=options)[0]
    return NamedModel("score", read_estimator(ref, options), type(ref).__name__)
