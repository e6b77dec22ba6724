#!/usr/bin/env bash
# Python 3.15, for the test of the package without its airflow extra.
source "$(dirname "$0")/../cache.sh"

install_python() {
  local python
  python=$(find_python "$2" || fetch_python "$2" "$1/fetched")
  "$python" -m venv --without-pip "$1"
}
install_once python315 install_python 3.15
