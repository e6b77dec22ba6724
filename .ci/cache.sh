# Sourced by the scripts in .ci/install. They install into one cache, which checkouts share.
# It is outside the home directory, so that the unprivileged user that runs Postgres can read it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/tools.sh

cache=$(realpath --canonicalize-missing "${NIGHTSCORE_TEST_CACHE:-/tmp/nightscore-test-cache}")
umask 022
mkdir -p "$cache"
if [ ! -O "$cache" ]; then
  echo "Another user owns the cache $cache. Set NIGHTSCORE_TEST_CACHE to another directory." >&2
  exit 1
fi

# install_once NAME FUNCTION [ARGUMENT...] calls FUNCTION with $cache/NAME and the arguments.
# It skips the call if the same function body and arguments have already succeeded. The stamp
# file is written last, so an interrupted installation starts again from an empty directory.
install_once() (
  local directory=$cache/$1 installer=$2 recipe
  shift 2
  recipe="$(declare -f "$installer") $*"
  local stamp_file=$directory/.installed

  exec 9>"$directory.lock"
  flock 9
  if [ -f "$stamp_file" ] && [ "$(cat "$stamp_file")" = "$recipe" ]; then
    return
  fi
  rm -rf "$stamp_file" "$directory"
  "$installer" "$directory" "$@"
  echo "$recipe" >"$stamp_file"
)

# copy_jars DIRECTORY COORDINATES... downloads Maven artifacts without their dependencies.
copy_jars() {
  local artifact
  for artifact in "${@:2}"; do
    mvn --quiet --batch-mode dependency:copy -Dartifact="$artifact" -DoutputDirectory="$1"
  done
}
