"""Selects the versions that `--use` requests. It only reads the registry."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache, partial

from nightscore.context import Context
from nightscore.errors import ModelError, SettingsError, suggest_name
from nightscore.promotion.champions import get_champion, get_version_for_date
from nightscore.registry.history import read_history


class VersionSelector:
    """Applies the rule `as-of` or `current`, and explicit versions of the form `MODEL=N`."""

    def __init__(self, context: Context, jobs: Sequence[str], use: Sequence[str]) -> None:
        model_names = {name for job in jobs for name in context.project.settings.jobs[job].models}
        self._rule, self._explicit = _parse_use(use, model_names)
        self._registry = context.registry
        self._get_history = cache(partial(read_history, self._registry))
        self._get_version = cache(self._registry.get_version)
        self._get_current = cache(
            lambda name: get_champion(self._registry, self._get_history(name)).number
        )
        for name, number in self._explicit.items():
            self._get_version(name, number)

    def applies_to(self, models: Sequence[str]) -> bool:
        """Return whether `--use` says anything about one of `models`."""
        return bool(self._rule or self._explicit.keys() & set(models))

    def select_versions(
        self, models: Sequence[str], day: date, published: Mapping[str, int]
    ) -> dict[str, int]:
        """Return a version for each of `models` on `day`. `published` has the day's old ones."""
        # Scores are deterministic, so the published versions reproduce the other columns.
        retained = {} if self._rule else dict(published)
        if self._rule == "as-of":  # the day keeps a model that has left the job since
            retained = {name: number for name, number in published.items() if name not in models}
        if self._rule != "current" and published:  # and does not gain one that came later
            models = [
                name
                for name in models
                if name in published
                or name in self._explicit
                or self._get_history(name).get_version_on(day)
            ]
        fixed = retained | self._explicit
        return {
            name: fixed.get(name) or self._select_champion(name, day, published)
            for name in dict.fromkeys([*models, *retained])
        }

    def check_versions_exist(self, versions: Mapping[str, int], models: Sequence[str]) -> None:
        """Raise ModelError if one of `versions` was deleted. `models` are those of the job now."""
        for name, number in versions.items():
            try:
                self._get_version(name, number)
            except ModelError as error:
                if name in models:
                    raise
                raise ModelError(
                    f"A day was scored with {name} v{number}, which is in neither the job nor the "
                    "registry now. To score it again without that model, pass --use current."
                ) from error

    def _select_champion(self, name: str, day: date, published: Mapping[str, int]) -> int:
        if self._rule == "current":
            return self._get_current(name)
        history = self._get_history(name)
        if history.get_version_on(day):
            return get_version_for_date(self._registry, history, day, published)
        self._get_current(name)  # raises if the model has no champion at all
        first_date = history.get_first_effective_date()
        advice = (
            f"Start at {first_date}, its first champion's date, or" if first_date else "You can"
        )
        raise ModelError(
            f"{name} had no champion on {day}. {advice} pass --use current to score with today's "
            "champion, which may have been trained on that day's outcomes."
        )


def _parse_use(use: Sequence[str], model_names: set[str]) -> tuple[str | None, dict[str, int]]:
    rule = None
    explicit: dict[str, int] = {}
    for text in use:
        if text in ("as-of", "current") and rule in (None, text):
            rule = text
            continue
        match = re.fullmatch(r"([\w-]+)=v?(\d{1,9})", text)
        if not match:
            raise SettingsError(
                f"Cannot use {text!r}. Give either as-of or current, and any versions as MODEL=N."
            )
        name = match[1]
        if name not in model_names:
            raise SettingsError(f"No job here scores {name!r}. {suggest_name(name, model_names)}")
        if explicit.setdefault(name, int(match[2])) != int(match[2]):
            raise SettingsError(f"--use gives two versions of {name}. Keep one.")
    return rule, explicit
