#!/usr/bin/env bash
# Postgres and Docker Compose, for the tests that run docker/compose.yaml as plain processes.
source "$(dirname "$0")/../cache.sh"

postgres_version=$(sed -n 's/.*image: postgres:\([0-9.]*\).*/\1/p' docker/compose.yaml)
install_once services create_conda_environment "postgresql=$postgres_version" docker-compose=5.5.1
