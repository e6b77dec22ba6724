"""Scores on Spark: spark-submit jobs/score.py --project DIR (--date D [--job JOB] | --plan FILE)"""

from nightscore.cli.submitted import run, score

run(score)
