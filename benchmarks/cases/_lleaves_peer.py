# /// script
# requires-python = "<3.14"
# dependencies = ["lleaves==1.3.0", "llvmlite==0.44.0"]
# ///
"""`_lleaves_peer.py MODEL MATRIX SCORES`: saves the scores, and prints the shortest CPU time.

lleaves needs an llvmlite that has no build for this project's Python, so uv runs it in its own.
"""

import sys
import time
import timeit

import lleaves
import numpy as np

model_path, matrix_path, scores_path = sys.argv[1:]
model = lleaves.Model(model_path)
model.compile(cache=f"{model_path}.o")
matrix = np.load(matrix_path).astype(np.float64)
np.save(scores_path, model.predict(matrix, n_jobs=1))
timer = timeit.Timer(lambda: model.predict(matrix, n_jobs=1), timer=time.thread_time)
print(min(timer.repeat(3, 1)))
