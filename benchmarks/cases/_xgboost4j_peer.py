"""Times XGBoost4J-Spark. Run by the Spark 3.5 environment: JARS EXPORTS OUTPUT TABLE..."""

import shutil
import sys
import time
from pathlib import Path

from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame, SparkSession

jars, exports, output, *tables = sys.argv[1:]
builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false")
builder = builder.config("spark.driver.memory", "4g")
# Else the JVM would only interpret the long method that encodes 50 columns.
builder = builder.config("spark.driver.extraJavaOptions", "-XX:-DontCompileHugeMethods")
spark = builder.config("spark.driver.extraClassPath", f"{jars}/*").getOrCreate()
load = spark._jvm.org.apache.spark.ml.PipelineModel.load
pipelines = {
    directory.name: load(str(directory)).stages() for directory in sorted(Path(exports).iterdir())
}

for table in tables:
    shutil.rmtree(output, ignore_errors=True)
    start_time = time.perf_counter()
    # Its fastest way: encode once, carry no other column, and ask for probabilities alone.
    frame = spark.read.parquet(table)
    for stage in list(next(iter(pipelines.values())))[:-1]:
        frame = DataFrame(stage.transform(frame._jdf), spark)
    frame = frame.select("key", "nightscore_features")
    for name, (*_, model) in pipelines.items():
        model.setRawPredictionCol("").setPredictionCol("").setProbabilityCol(name)
        frame = DataFrame(model.transform(frame._jdf), spark)
    scores = (vector_to_array(frame[name])[1].alias(name) for name in pipelines)
    frame.select("key", *scores).write.parquet(output)
    print(time.perf_counter() - start_time)
