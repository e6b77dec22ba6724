"""Training with no project and no registry."""

import nightscore

ALGORITHMS = ["xgboost", "logistic_regression"]


def fit_table(frame, label="churned", keys="id", **settings):
    return nightscore.train(frame, label, keys=keys, **settings)
