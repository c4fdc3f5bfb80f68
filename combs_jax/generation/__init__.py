"""Generating text: sampling, the batch scheduler and speculation."""

from combs_jax.generation.api import generate, stream
from combs_jax.generation.sampling import History
from combs_jax.generation.scheduler import PromptCache
from combs_jax.generation.transcript import Generation

__all__ = ["Generation", "History", "PromptCache", "generate", "stream"]
