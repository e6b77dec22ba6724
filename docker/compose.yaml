# Postgres, MLflow, Airflow and a Spark cluster on one machine. See docs/deployment.md.
name: nightscore

x-image: &image
  image: nightscore:local
  pull_policy: never
  init: true
  restart: unless-stopped
  volumes:
    - ${NIGHTSCORE_PROJECT:-..}:/project
    - state:/var/lib/nightscore

x-database-password: &database-password
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in docker/.env}

x-airflow-environment: &airflow-environment
  <<: *database-password
  AIRFLOW_HOME: /var/lib/nightscore/airflow
  AIRFLOW__API__BASE_URL: http://localhost:8080
  AIRFLOW__API__SECRET_KEY: ${AIRFLOW_SECRET:?Set AIRFLOW_SECRET in docker/.env}
  AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_SECRET:?Set AIRFLOW_SECRET in docker/.env}
  AIRFLOW__CORE__DAGS_FOLDER: /project/dags
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow-api:8080/execution/
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__PARALLELISM: "4"
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /var/lib/nightscore/passwords.json
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://nightscore@postgres:5432/airflow
  MASTER: spark://spark-master:7077
  MLFLOW_TRACKING_URI: http://mlflow:5000
  NIGHTSCORE_MLFLOW_PAGE: http://localhost:5000

x-airflow: &airflow
  <<: *image
  environment: *airflow-environment
  depends_on:
    airflow-init: {condition: service_completed_successfully}
    mlflow: {condition: service_healthy}

services:
  postgres:
    image: postgres:18.6-trixie
    restart: unless-stopped
    environment:
      POSTGRES_USER: nightscore
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in docker/.env}
    volumes:
      # From version 18, the image keeps its data in a versioned subdirectory of this one.
      - postgres:/var/lib/postgresql
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, which the image opens only after it has made the databases.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=nightscore]
      interval: 5s
      retries: 30

  mlflow:
    <<: *image
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --backend-store-uri=postgresql+psycopg://nightscore@postgres:5432/mlflow
      - --artifacts-destination=/var/lib/nightscore/artifacts
    environment:
      <<: *database-password
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 60

  airflow-init:
    <<: *image
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        UID: ${NIGHTSCORE_UID:-1000}
    pull_policy: build
    restart: "no"
    command:
      - sh
      - -ec
      - |
        umask 077
        python -c 'import json, os; print(json.dumps({"admin": os.environ["ADMIN_PASSWORD"]}))' \
          > /var/lib/nightscore/passwords.json
        airflow db migrate
    environment:
      <<: *airflow-environment
      ADMIN_PASSWORD: ${AIRFLOW_PASSWORD:?Set AIRFLOW_PASSWORD in docker/.env}
    depends_on:
      postgres: {condition: service_healthy}

  airflow-api:
    <<: *airflow
    command: [airflow, api-server, --host=0.0.0.0, --port=8080]
    ports: ["127.0.0.1:8080:8080"]

  airflow-dags:
    <<: *airflow
    command: [airflow, dag-processor]

  airflow-scheduler:
    <<: *airflow
    # The web page reads task logs from the shared volume.
    command: [airflow, scheduler, --skip-serve-logs]

  spark-master:
    <<: *image
    command:
      - spark-class
      - org.apache.spark.deploy.master.Master
      - --host
      - spark-master
      - --port
      - "7077"
      - --webui-port
      - "8081"
    environment:
      SPARK_MASTER_OPTS: -Dspark.master.rest.enabled=false
    ports: ["127.0.0.1:8081:8081"]

  spark-worker:
    <<: *image
    command:
      - spark-class
      - org.apache.spark.deploy.worker.Worker
      - --webui-port
      - "8082"
      - --work-dir
      - /var/lib/nightscore/spark
      - spark://spark-master:7077
    environment:
      SPARK_WORKER_OPTS: -Dspark.worker.cleanup.enabled=true
    depends_on: [spark-master]

volumes:
  postgres:
  state:
