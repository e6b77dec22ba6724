"""Exports a version: spark-submit jobs/convert.py --project DIR --model NAME --version N"""

from nightscore.cli.submitted import convert, run

run(convert)
