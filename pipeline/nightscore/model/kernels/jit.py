"""Compiles kernels with Numba, and caches the machine code between processes."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Kernels allocate nothing, so Numba's reference counting (`_nrt`) would only slow their calls.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, to be inlined into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, to be called from Python. Cache it on disk if possible."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    if directory := _get_cache_directory():
        config: Any = numba.config
        user_directory = config.CACHE_DIR
        config.CACHE_DIR = directory
        try:
            dispatcher._cache = _KernelCache(function)
        finally:
            config.CACHE_DIR = user_directory
    return dispatcher


class _KernelCache(FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load machine code without first importing Numba's compiler registries and SciPy.

        That takes longer than importing Numba, and code that allocates nothing does not need them.
        """
        return self._load_overload(signature, target_context)


@cache
def _get_cache_directory() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    if not sources:  # imported from a zip file
        return ""
    # Numba detects a change to a kernel's own file, but not to the functions that it inlines.
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    home_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    for root in (os.environ.get("NUMBA_CACHE_DIR") or home_cache, tempfile.gettempdir()):
        directory = Path(root, f"nightscore-kernels-{os.getuid()}")
        with suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The cache is executable code: never load it from a directory that another user owns.
            if directory.lstat().st_uid == os.getuid() and os.access(directory, os.W_OK):
                return str(directory / digest)
    return ""
