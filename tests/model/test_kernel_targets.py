"""The kernels on other CPUs. Numba reads its target on import, so each test starts a process."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86-64 CPUs"),
]

AVX512 = "+avx2,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vbmi"
PRINT_ASSEMBLY = """
import numba, numpy as np
from nightscore.model.forest import Forest, Tree
from nightscore.model.kernels import bit_sliced, plan, shap, shap_plan, split_encoder

kernels = []
def compile_without_running(kernel):
    kernels.append(kernel)
    return lambda *args: kernel.compile(tuple(map(numba.typeof, args)))

plan.is_traversal_faster = lambda *_: False
split_encoder.encode_numbers = compile_without_running(split_encoder.encode_numbers)
bit_sliced.add_margins = compile_without_running(bit_sliced.add_margins)
stump = Tree(left_children=[1, -1, -1], right_children=[2, -1, -1], features=[0] * 3,
             thresholds=[0] * 3, default_left=[0] * 3, leaf_values=[0] * 3)
for dtype in (np.float32, np.float64):
    forest = Forest.from_trees([stump], feature_count=1, base_margin=[0], input_dtype=dtype,
                               margin_dtype=dtype, comparison="<")
    plan.KernelPlan([forest], [np.arange(1)]).compute_margins(np.zeros((1, 512), dtype), 512)
shap.compute_shap_values = compile_without_running(shap.compute_shap_values)
shap_plan.ShapPlan(forest, np.ones(3)).compute_values(np.zeros((1, 512)), 512, 0)
assert "vpermilps" in "".join(kernels.pop().inspect_asm().values())
print(*(text for kernel in kernels for text in kernel.inspect_asm().values()))
"""


def run_python(arguments, cpu, features, **variables):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features} | variables
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        pytest.param("generic", "", id="portable"),
        pytest.param("haswell", "+avx2", id="avx2"),
        # The kernels emit their AVX-512 code, and LLVM, which obeys the last flag, emulates it.
        pytest.param("haswell", f"{AVX512},-avx512f", id="emulated avx512"),
    ],
)
def test_margins_match_reference_on_target(cpu, features):
    if features and not binding.get_host_cpu_features()["avx2"]:
        pytest.skip("this CPU has no AVX2")
    tests = str(Path(__file__).with_name("test_forest.py"))
    run_python(["-m", "pytest", "-q", "-x", tests, "-k", "bit_sliced"], cpu, features)


def test_shap_values_match_enumeration_on_portable_target():
    tests = str(Path(__file__).with_name("test_shap_kernel.py"))
    run_python(["-m", "pytest", "-q", "-x", tests, "-k", "enumerated"], "generic", "")


def test_avx512_code_permutes_registers(tmp_path):
    assembly = run_python(
        ["-c", PRINT_ASSEMBLY], "icelake-server", AVX512, NUMBA_CACHE_DIR=str(tmp_path)
    )
    for instruction in ("vpermb", "vpternlog", "vpunpcklbw", "%zmm"):
        assert instruction in assembly
    # These appear when LLVM does not recognise a permutation, and moves single lanes.
    for instruction in ("vpextrb", "vpinsrb", "vpextrd"):
        assert instruction not in assembly
