"""The shell functions that find Python and Java and that fill the test cache, on mock programs."""

import shutil
import subprocess

import pytest

from support import REPOSITORY

SYSTEM_PROGRAMS = ("cat", "dirname", "flock", "mkdir", "realpath", "rm", "sed")


@pytest.fixture
def run_shell(tmp_path):
    """Runs code after .ci/cache.sh, with a PATH that has no real Python, Java, conda or uv."""
    (tmp_path / "bin").mkdir()
    for name in SYSTEM_PROGRAMS:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    variables = {
        "PATH": f"{tmp_path}/shims:{tmp_path}/bin",
        "NIGHTSCORE_TEST_CACHE": str(tmp_path / "cache"),
    }

    def run_code(code):
        command = [shutil.which("bash"), "-c", f"source .ci/cache.sh\n{code}"]
        return subprocess.run(
            command, cwd=REPOSITORY, env=variables, capture_output=True, text=True
        )

    return run_code


def write_program(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{code}\n")
    path.chmod(0o755)


def test_find_python_skips_failing_shims_and_other_versions(run_shell, tmp_path):
    write_program(tmp_path / "shims/python3.14", "exit 127")
    write_program(tmp_path / "bin/python3", "echo 3.15")
    assert run_shell("find_python 3.14").returncode == 1
    assert run_shell("find_python 3.15").stdout == f"{tmp_path}/bin/python3\n"

    write_program(tmp_path / "bin/python3.14", "echo 3.14")
    assert run_shell("find_python 3.14").stdout == f"{tmp_path}/bin/python3.14\n"


def test_fetch_python_fails_when_the_download_fails(run_shell, tmp_path):
    write_program(tmp_path / "bin/micromamba", "exit 1")
    result = run_shell('fetch_python 3.14 "$cache/python" || echo failed')
    assert result.stdout == "failed\n"


def test_find_java_home_follows_links_and_checks_the_version(run_shell, tmp_path):
    write_program(tmp_path / "jdk/bin/java", "echo 'openjdk version \"99.0.1\"' >&2")
    (tmp_path / "bin/java").symlink_to(tmp_path / "jdk/bin/java")
    assert run_shell("find_java_home 99").stdout == f"{tmp_path}/jdk\n"


def test_install_once_repeats_only_failed_or_changed_installations(run_shell):
    # mkdir fails if the directory of an earlier attempt remains.
    installer = 'install() { mkdir "$1"; $STEP; echo "installed $2"; }\n'

    def install_version(version, step="true"):
        return run_shell(f"{installer}STEP={step}; install_once tool install {version}")

    assert install_version(1, step="false").returncode == 1
    assert install_version(1).stdout == "installed 1\n"
    repeated = install_version(1)
    assert (repeated.returncode, repeated.stdout) == (0, "")
    assert install_version(2).stdout == "installed 2\n"
