import contextlib
import os
import shutil
import tempfile

import jax
import pytest
from hypothesis import settings

QUICK_TO_COMPILE = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default keeps three digits


def pytest_configure(config):
    """Compiling is most of the suite's time. So XLA optimizes less, and all processes of a run share what it makes."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["XDG_CACHE_HOME"] = folder  # commands under test keep out of the user's own cache
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(folder, "programs")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        os.environ["XLA_FLAGS"] = f"{QUICK_TO_COMPILE} {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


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
