import jax
import pytest


@pytest.fixture(scope="module")
def unoptimised():
    """For tests of many tiny programs, which take longer to compile than to run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
