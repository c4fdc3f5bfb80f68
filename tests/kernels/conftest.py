import jax
import pytest

from combs_jax.kernels.dispatch import has_kernels

collect_ignore_glob = ["test_hopper_*.py"] if jax.__version_info__ < (0, 11, 2) else []


@pytest.fixture
def threads(monkeypatch):
    """Thread-level kernels run on the GPU where they can, and are simulated elsewhere."""
    from combs_jax.kernels.hopper import threads
    from tests import simulator

    if not has_kernels():
        monkeypatch.setattr(threads, "launch", simulator.launch)
    yield
    if not has_kernels():
        jax.clear_caches()
