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


@pytest.fixture
def interpret():
    """The option with which array-level kernels run on this machine."""
    if has_kernels():
        return None
    if jax.__version_info__ < (0, 12):
        pytest.skip("JAX interprets these kernels from 0.12 on")
    from jax.experimental.pallas import mosaic_gpu

    return mosaic_gpu.InterpretGPUParams()
