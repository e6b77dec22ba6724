#!/usr/bin/env bash
# XGBoost4J-Spark's jars, and the Spark 3.5 that loads them. Needs Maven and conda.
source "$(dirname "$0")/../cache.sh"

# Spark 3.5 supports neither our Java nor our Python. An export must load without nightscore.
install_spark35() {
  create_conda_environment "$1" python=3.11 openjdk=17
  .venv/bin/uv pip install --quiet --python "$1/bin/python" --compile-bytecode \
    pyspark==3.5.10 numpy==2.4.6 pandas==3.1.2
}
install_once spark35 install_spark35

for version in 1.7.6 2.1.4; do
  install_once "xgboost4j-$version" copy_jars ml.dmlc:xgboost4j{-spark,}_2.12:"$version"
done
# From 3.0 on, the Spark jar holds the native library too.
for version in 3.0.4 3.4.0; do
  install_once "xgboost4j-$version" copy_jars "ml.dmlc:xgboost4j-spark_2.12:$version"
done
