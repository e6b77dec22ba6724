# Functions that find or fetch Python and Java. Sourced by setup.sh and by .ci/cache.sh.

# find_conda prints the path of a conda client, or fails.
find_conda() {
  command -v micromamba || command -v mamba || command -v conda
}

# create_conda_environment PREFIX PACKAGE... installs the packages from conda-forge.
create_conda_environment() {
  local conda
  if ! conda=$(find_conda); then
    echo "Installing ${*:2} needs micromamba, mamba or conda, and none is on PATH." >&2
    return 1
  fi
  "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2
}

# get_python_version EXECUTABLE prints the minor version, such as 3.14, or nothing.
get_python_version() {
  "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

# find_python VERSION prints the path of an installed interpreter of that minor version, or fails.
find_python() {
  local candidate
  # Every match is tried, because a pyenv shim fails for a version that is not selected.
  while read -r candidate; do
    if [ "$(get_python_version "$candidate")" = "$1" ]; then
      echo "$candidate"
      return
    fi
  done < <(type -aP "python$1" python3)
  return 1
}

# fetch_python VERSION DIRECTORY installs that minor version, and prints the interpreter's path.
fetch_python() {
  rm -rf "$2"
  if find_conda >/dev/null; then
    create_conda_environment "$2" "python=$1" && echo "$2/bin/python"
    return
  fi
  local uv
  if ! uv=$(command -v uv); then
    python3 -m venv "$2/uv" >&2 && "$2/uv/bin/pip" install --quiet uv >&2 || return
    uv=$2/uv/bin/uv
  fi
  UV_PYTHON_INSTALL_DIR=$2 "$uv" python install --no-bin "$1" >&2 &&
    UV_PYTHON_INSTALL_DIR=$2 "$uv" python find --no-project --managed-python "$1"
}

# get_java_version EXECUTABLE prints the major version, such as 25, or nothing.
get_java_version() {
  "$1" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p' || true
}

# find_java_home VERSION prints the home of an installed Java of that major version, or fails.
find_java_home() {
  local candidate
  for candidate in $(type -aP java) /usr/lib/jvm/*/bin/java; do
    candidate=$(realpath "$candidate" 2>/dev/null) || continue
    if [[ $candidate == */bin/java && $(get_java_version "$candidate") == "$1" ]]; then
      echo "${candidate%/bin/java}"
      return
    fi
  done
  return 1
}
