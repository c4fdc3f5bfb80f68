import jax
import pytest


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """The JAX settings that the command asks for, which must not reach the other tests."""
    asked = {}
    monkeypatch.setattr(jax.config, "update", asked.__setitem__)
    return asked
