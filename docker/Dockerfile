# One image for Airflow, MLflow and Spark, so that drivers and executors have the same packages.
FROM python:3.14-slim-trixie

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-25-jre-headless libgomp1 procps \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.lock /source/
RUN pip install --no-cache-dir --no-deps --requirement /source/requirements.lock
COPY . /source
RUN pip install --no-cache-dir --no-deps /source

# The owner of the project directory, which is mounted at /project.
ARG UID=1000
RUN useradd --uid "$UID" --create-home nightscore \
    && install --directory --owner nightscore /project /var/lib/nightscore
USER nightscore
WORKDIR /project
CMD ["nightscore", "--help"]
