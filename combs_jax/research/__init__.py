"""Interventions, gradients and adapters, each as a transformation of params. `research.nnx` holds the NNX module."""

from combs_jax.research.capturing import Capture, capture, final_norm
from combs_jax.research.gradients import loss, remat
from combs_jax.research.lora import add_lora, lora_factors, merge_lora, with_factors
from combs_jax.research.patching import patch, steer, unpatch
from combs_jax.research.peft import load_lora, save_lora

__all__ = [
    "Capture",
    "add_lora",
    "capture",
    "final_norm",
    "load_lora",
    "lora_factors",
    "loss",
    "merge_lora",
    "patch",
    "remat",
    "save_lora",
    "steer",
    "unpatch",
    "with_factors",
]
