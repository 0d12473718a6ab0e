import contextlib
import gc
import os
import shutil
import subprocess
import sys
import tempfile

import jax
import pytest
from hypothesis import settings

from jaxrl_value.backend import compiler

QUICK_TO_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)
# About a minute's worth, which touches the equations, the replay ring, the loop, the solvers and the folders.
QUICK = (
    "tests/mdp/",
    "tests/parts/",
    "tests/agents/test_settings.py",
    "tests/agents/test_tabular.py",
    "tests/solvers/test_textbook.py",
    "tests/sweeps/test_reports.py",
    "tests/test_architecture.py",
    "tests/test_core_calls.py",
    "tests/test_docstrings.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default keeps three digits


def pytest_configure(config):
    """Compiling is most of the suite's time. So XLA optimizes less, and all processes of a run share what it makes.

    Set XLA_FLAGS, even to nothing, to test with the usual compiler. The README's job always has that.
    """
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["XDG_CACHE_HOME"] = folder  # commands under test keep out of the user's own cache
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(folder, "programs")
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        trial = os.environ | {"XLA_FLAGS": QUICK_TO_COMPILE, "JAX_PLATFORMS": "cpu"}  # an unknown flag ends a process
        known = subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], env=trial, capture_output=True)
        if not known.returncode and "XLA_FLAGS" not in os.environ:
            os.environ["XLA_FLAGS"] = QUICK_TO_COMPILE
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000, 50, 100)  # tracing makes millions of small objects


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK):
            item.add_marker(pytest.mark.quick)


@pytest.fixture
def optimized(monkeypatch):
    """For the few tests whose `train` computes for longer than it compiles."""
    monkeypatch.setattr(compiler, "_ON_CPU", (*compiler._ON_CPU, ("xla_backend_optimization_level", 2)))


@pytest.fixture
def compilations():
    """A context manager that lists the programs that XLA compiles inside it."""

    @contextlib.contextmanager
    def watch():
        names = []

        def note(event, seconds, fun_name="", **_):
            if event == "/jax/core/compile/backend_compile_duration":
                names.append(fun_name)

        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(note)

    return watch
