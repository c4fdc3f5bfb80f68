import os
from pathlib import Path

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share one GPU
os.environ.setdefault("TQDM_DISABLE", "1")
jax.config.update("jax_num_cpu_devices", 8)  # for meshes; the first is the default
jax.config.update("jax_numpy_rank_promotion", "raise")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data, which stands beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the public test data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def smollm2():
    """The hub id of the real model that the tests run."""
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs a real model from the hub")
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
