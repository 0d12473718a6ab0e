import contextlib

import jax
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default keeps three digits


@pytest.fixture(autouse=True, scope="session")
def _private_compilation_cache(tmp_path_factory):
    """Commands under test keep their compiled programs out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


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
