#!/usr/bin/env bash
# Builds the virtual environment named by $1 from the lock file. A Python or Java that has to be
# fetched is installed inside it. PYTHON optionally names the interpreter.
set -euo pipefail
source scripts/tools.sh

mkdir -p "$1"
venv=$(cd "$1" && pwd)
python_version=$(cat .python-version)
java_version=25

create_virtual_environment() {
  local python=${PYTHON:-}
  if [ -n "$python" ] && [ "$(get_python_version "$python")" != "$python_version" ]; then
    echo "PYTHON is $python, which is not Python $python_version. Change it or unset it." >&2
    exit 1
  fi
  if [ -f "$venv/pyvenv.cfg" ]; then
    echo "Rebuilding $venv with Python $python_version." >&2
    rm -rf "${venv:?}"/{bin,include,lib,lib64,pyvenv.cfg}
  fi
  if [ -z "$python" ]; then
    python=$(find_python "$python_version" || fetch_python "$python_version" "$venv/python") || {
      echo "Python $python_version was not found and could not be fetched. Install it, then run:" >&2
      echo "  make setup PYTHON=/path/to/python$python_version" >&2
      exit 1
    }
  fi
  "$python" -m venv "$venv"
}

# nightscore uses $venv/java/lib/jvm where that exists, and otherwise the default Java.
provide_java() {
  local java_home
  [ "$(get_java_version "$venv/java/lib/jvm/bin/java")" != $java_version ] || return 0
  rm -rf "$venv/java"
  [ "$(get_java_version "${JAVA_HOME:+$JAVA_HOME/bin/}java")" != $java_version ] || return 0

  if ! java_home=$(find_java_home $java_version); then
    rm -rf "$venv/openjdk"
    create_conda_environment "$venv/openjdk" openjdk=$java_version || {
      echo "Java $java_version was not found. Install it or set JAVA_HOME, then run this again:" >&2
      echo "  Debian 13, Ubuntu: sudo apt-get install openjdk-$java_version-jre-headless" >&2
      echo "  macOS:             brew install --cask temurin@$java_version" >&2
      exit 1
    }
    java_home=$venv/openjdk/lib/jvm
  fi
  # Linked last, so that an interrupted download is never used.
  mkdir -p "$venv/java/lib"
  ln -s "$java_home" "$venv/java/lib/jvm"
}

if [ "$(get_python_version "$venv/bin/python")" != "$python_version" ] || [ ! -x "$venv/bin/pip" ]; then
  create_virtual_environment
fi
provide_java

"$venv/bin/python" -m pip install --quiet "$(grep '^uv==' requirements.lock)"
# Without bytecode, every Spark worker starts seconds late.
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode --no-deps \
  --requirement requirements.lock --editable .
