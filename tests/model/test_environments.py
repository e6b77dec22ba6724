"""The kernels in other processes: other CPUs, and unwritable caches."""

import subprocess
import sys

import pytest

from support import REPOSITORY, get_clean_environment

KERNEL_TESTS = ["-m", "pytest", "-q", "-x", "tests/model/test_kernels.py"]


def run(python, arguments, **variables):
    done = subprocess.run(
        [python, *arguments],
        cwd=REPOSITORY,
        env=get_clean_environment() | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cpu_has(feature):
    from llvmlite import binding

    return binding.get_host_cpu_features().get(feature, False)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("cpu", "features"), [("generic", ""), ("haswell", "+avx2"), ("skylake-avx512", "+avx512f")]
)
def test_other_processors_give_the_same_margins(cpu, features):
    if features and not cpu_has("avx512bw" if "512" in features else "avx2"):
        pytest.skip(f"this processor cannot run code for {cpu}")
    arguments = [*KERNEL_TESTS, "-k", "generated or thresholds"]
    run(sys.executable, arguments, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)


@pytest.mark.parametrize("temporary", ["writable", "unwritable"])
def test_kernels_run_where_home_cannot_be_written(tmp_path, temporary):
    # A folder below a file cannot be made even by root, whom permissions do not stop.
    (tmp_path / "file").touch()
    folder = tmp_path if temporary == "writable" else tmp_path / "file/tmp"
    script = (
        f"import tempfile; tempfile.tempdir = {str(folder)!r}\n"
        "import numpy as np, pyarrow as pa\n"
        "from nightscore.model.features import Feature\n"
        "out = np.empty(2); Feature('x').encode(pa.array([1.5, None]), out); print(out)"
    )
    home = str(tmp_path / "file/home")
    shown = run(sys.executable, ["-c", script], HOME=home, XDG_CACHE_HOME="", NUMBA_CACHE_DIR="")
    assert shown.strip() == "[1.5 nan]"
    assert bool(list(tmp_path.rglob("*.nbc"))) == (temporary == "writable")
