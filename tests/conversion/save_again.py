"""Loads and saves pipelines with Spark's own code. Arguments: a classpath, then FROM=TO pairs."""

import sys

from pyspark.sql import SparkSession

builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
spark = builder.config("spark.driver.extraClassPath", sys.argv[1]).getOrCreate()
for pair in sys.argv[2:]:
    source, target = pair.split("=")
    spark._jvm.org.apache.spark.ml.PipelineModel.load(source).save(target)
