"""The project's Airflow DAGs. They follow nightscore.yaml and the files in models/."""

from pathlib import Path

from nightscore.airflow import build_dags

daily, backfill = build_dags(Path(__file__).parent.parent)
