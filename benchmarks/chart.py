"""Draws docs/speed.png from the last run of the case `reference`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from cases.reference import ROW_COUNT
from harness import CACHE_DIRECTORY


def main() -> None:
    seconds = {}
    for result in json.loads((CACHE_DIRECTORY / "reference.json").read_text()):
        if "peer" in result:
            seconds[result["work"]] = result["seconds"]
            seconds[result["peer"]] = result["peer_seconds"]
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    axes = Figure(figsize=(8, 3.4), layout="constrained").subplots()
    colors = ["#1f5fa8" if name.startswith("nightscore") else "#a9b0b8" for name in names]
    bars = axes.barh(names, [ROW_COUNT / seconds[name] / 1e6 for name in names], color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.set_xlabel("Million rows a second, by three models, Parquet to Parquet, on two cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(Path(__file__).parents[1] / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
