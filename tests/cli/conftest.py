import pytest


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    """A command in this process would turn on the user's real cache for every later test."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
