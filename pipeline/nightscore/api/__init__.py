"""The library calls behind `nightscore.load`, `nightscore.score` and `nightscore.train`."""
