"""Profiles: named overlays that adapt one project to several environments."""

from typing import Any

from nightscore.errors import SettingsError, suggest_name

PROFILE_VARIABLE = "NIGHTSCORE_PROFILE"
# Each has several forms, such as a path or a table, whose keys cannot be combined.
_REPLACED_KEYS = {"input", "output", "data", "labels"}


def split_profiles(document: Any, source: object) -> tuple[Any, dict[str, dict[str, Any]]]:
    """Return the project's `document` without its `profiles`, and the overlays by name."""
    if not isinstance(document, dict):
        return document, {}
    profiles = document.get("profiles") or {}
    base = {key: value for key, value in document.items() if key != "profiles"}
    if isinstance(profiles, dict):
        overlays = {str(name): overlay or {} for name, overlay in profiles.items()}
        if all(map(_is_overlay, overlays.values())):
            return base, overlays
    raise SettingsError(
        f"{source}: profiles must map each name to the settings that it changes, as in "
        "`profiles: {prod: {tracking: ..., models: {churn: {data: ...}}}}`."
    )


def get_overlay(overlays: dict[str, dict[str, Any]], name: str, source: object) -> dict[str, Any]:
    """Return a copy of the overlay called `name`."""
    if name not in overlays:
        raise SettingsError(
            f"{source} has no profile {name!r}. {suggest_name(name, overlays)} "
            f"Check --profile and {PROFILE_VARIABLE}."
        )
    return dict(overlays[name])


def merge_overlay(base: Any, overlay: Any) -> Any:
    """Return `base` with `overlay` applied. Mappings are merged, and other values replaced."""
    if not isinstance(base, dict) or not isinstance(overlay, dict):
        return overlay
    return base | {
        key: value if key in _REPLACED_KEYS else merge_overlay(base.get(key), value)
        for key, value in overlay.items()
    }


def _is_overlay(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("models", {}), dict)
