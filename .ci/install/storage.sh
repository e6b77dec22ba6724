#!/usr/bin/env bash
# An S3 server, and the jars of Delta and Iceberg. Needs Maven and conda.
source "$(dirname "$0")/../cache.sh"

install_once s3 create_conda_environment seaweedfs=4.18

# Iceberg has no runtime for a Spark after 4.1, which fails on Java 25. The test runs our own
# interpreter with this PySpark first on PYTHONPATH.
install_iceberg() {
  create_conda_environment "$1" openjdk=21
  copy_jars "$1" org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0
  .venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --no-deps \
    --target "$1/site-packages" pyspark==4.1.4
}
install_once iceberg install_iceberg

install_delta() {
  mkdir "$1"
  cat >"$1/pom.xml" <<'POM'
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>nightscore</groupId><artifactId>delta-jars</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>io.delta</groupId><artifactId>delta-spark_4.3_2.13</artifactId><version>4.5.0</version>
      <exclusions>
        <exclusion><groupId>org.apache.hadoop</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>io.unitycatalog</groupId><artifactId>*</artifactId></exclusion>
      </exclusions>
    </dependency>
  </dependencies>
</project>
POM
  mvn --quiet --batch-mode --file "$1/pom.xml" dependency:copy-dependencies \
    -DincludeGroupIds=io.delta,org.roaringbitmap -DoutputDirectory="$1"
}
install_once delta install_delta
