import pytest

from optlab_jax.checking.subject import Subject


@pytest.fixture
def measured(x64):
    """One module's findings, by name."""

    def measure(module, factory, space=None):
        return {finding.name: finding for finding in module.measure(Subject(factory, space))}

    return measure
