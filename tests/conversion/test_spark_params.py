"""The parameters of saved Spark ML stages. The stages are written without a JVM."""

import inspect

import numpy as np
import pytest
from pyspark.ml import classification, feature, regression
from pyspark.ml.param import Param

import nightscore
from nightscore.conversion.exporters import stages
from nightscore.conversion.importers.spark_ml import MODEL_STAGE_PARAMS
from nightscore.conversion.importers.spark_trees import TREE_MODELS
from nightscore.conversion.importers.tracing import FEATURE_STAGE_PARAMS
from nightscore.errors import ModelError

FEATURE_STAGES = """
    VectorAssembler StringIndexerModel OneHotEncoderModel ImputerModel StandardScalerModel
"""


def list_params(class_name):
    [stage_class] = [
        getattr(module, class_name)
        for module in (classification, regression, feature)
        if class_name in module.__all__
    ]
    members = inspect.getmembers_static(stage_class)
    return {name for name, value in members if isinstance(value, Param)}


def write_logistic_pipeline(directory, output_count=1, assembler_params=None, **params):
    assembler = stages.build_assembler(["a", "b"], "features")
    assembler.params.update(assembler_params or {})
    coefficients = np.ones((output_count, 2))
    logistic = stages.build_logistic_stage(coefficients, np.zeros(output_count), params)
    stages.write_pipeline([assembler, logistic], directory)
    return directory


@pytest.mark.parametrize(
    ("class_names", "supported_params"),
    [
        (["LogisticRegressionModel", *TREE_MODELS], MODEL_STAGE_PARAMS),
        (FEATURE_STAGES.split(), FEATURE_STAGE_PARAMS),
    ],
    ids=["models", "features"],
)
def test_supported_params_are_those_of_the_installed_spark(class_names, supported_params):
    assert set().union(*map(list_params, class_names)) == set(supported_params.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": 2}, "LogisticRegressionModel stage has the unknown .* 'temperature'"),
        ({"assembler_params": {"clip": 1}}, "VectorAssembler stage has the unknown .* 'clip'"),
        ({"output_count": 3, "thresholds": [1, 1, 2]}, "Clear `thresholds`"),
    ],
)
def test_load_rejects_a_param_that_it_cannot_apply(arguments, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        nightscore.load(write_logistic_pipeline(tmp_path, **arguments))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"threshold": 0.5}, None),
        ({"threshold": 0.25}, np.nextafter(0.25, 1)),
        ({"threshold": 0.5, "thresholds": [3, 1]}, np.nextafter(0.25, 1)),
        ({"output_count": 3, "threshold": 0.25, "thresholds": [2, 2, 2]}, None),
    ],
)
def test_load_keeps_the_threshold_of_a_binary_model(arguments, expected, tmp_path):
    assert nightscore.load(write_logistic_pipeline(tmp_path, **arguments)).threshold == expected
