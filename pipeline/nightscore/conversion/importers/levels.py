"""Category levels for models that store only the codes that their trees split on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from nightscore.errors import ModelError, format_values, suggest_name
from nightscore.model.features import Feature, Levels
from nightscore.model.forest import Forest

CODES = "codes"  # in place of a feature's levels: the column already contains the codes

type LevelOptions = Mapping[str, Sequence[Any] | Literal["codes"]]


def normalize_levels(name: str, raw_levels: Iterable[Any]) -> Levels:
    """Convert `raw_levels`, the levels of the column `name`, to text, integers or floats."""
    levels: list[Any] = [
        level.item() if isinstance(level, np.generic) else level for level in raw_levels
    ]
    if levels and all(isinstance(level, int | float) and np.isfinite(level) for level in levels):
        are_integers = all(level == int(level) for level in levels)
        levels = [int(level) if are_integers else float(level) for level in levels]
    elif not all(isinstance(level, str) for level in levels):
        raise ModelError(
            f"The levels of {name!r} are {format_values(levels)}, but must be all text or all "
            "finite numbers."
        )
    if len(set(levels)) < len(levels):
        raise ModelError(f"The levels of {name!r} have duplicates: {format_values(levels)}.")
    return tuple(levels)


def parse_level_options(options: LevelOptions | None) -> dict[str, Levels | None]:
    """Return the levels that `options` gives each column, with None for a column of codes."""
    if not isinstance(options, Mapping | None):
        raise ModelError(f"`levels` is {options!r}, but must map column names to lists of levels.")
    levels: dict[str, Levels | None] = {}
    for name, value in (options or {}).items():
        if isinstance(value, str) and value == CODES:
            levels[str(name)] = None
        elif isinstance(value, str | Mapping | set) or not isinstance(value, Iterable):
            raise ModelError(
                f"The levels of {name!r} are {value!r}. Give a list in training order, or "
                f"{CODES!r} if the column contains the codes."
            )
        else:
            levels[str(name)] = normalize_levels(str(name), value)
    return levels


def find_max_codes(forest: Forest) -> dict[int, int]:
    """Return the largest code in the categorical splits of `forest`, by feature index."""
    max_codes: dict[int, int] = {}
    for node, codes in forest.categories.items():
        index = int(forest.feature[node])
        max_codes[index] = max(max_codes.get(index, 0), int(codes.max(initial=0)))
    return max_codes


def unpack_bitset(words: np.ndarray) -> np.ndarray:
    """Return the codes in the bitset `words`, where code c is bit c % 32 of word c // 32."""
    bits = np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little")
    return np.flatnonzero(bits)


def assign_levels(
    features: Sequence[Feature], options: LevelOptions | None, max_codes: Mapping[int, int]
) -> tuple[Feature, ...]:
    """Give the `features` without stored levels those in `options`.

    `max_codes` is from `find_max_codes`.
    """
    user_levels = parse_level_options(options)
    features = list(features)
    for index, feature in enumerate(features):
        if feature.name not in user_levels or feature.levels:
            continue
        levels = user_levels[feature.name]
        if levels is not None and len(levels) <= max_codes.get(index, -1):
            raise ModelError(
                f"`levels` has {len(levels)} levels for {feature.name!r}, but the model splits on "
                f"code {max_codes[index]}. List every level that the column had in training."
            )
        features[index] = replace(feature, levels=levels, has_unknown_levels=False)
    return tuple(features)


def check_levels_applied(features: Sequence[Feature], options: LevelOptions | None) -> None:
    """Raise ModelError unless `features` have all the levels in `options`."""
    model_levels = {feature.name: feature.levels for feature in features}
    for name, levels in parse_level_options(options).items():
        if name not in model_levels:
            suggestion = suggest_name(name, model_levels)
            raise ModelError(f"`levels` names {name!r}, which is not a feature. {suggestion}")
        if model_levels[name] != levels:
            raise ModelError(
                f"The model records its own encoding of {name!r}. Remove it from `levels`."
            )
