"""From a source to a spec and named tensors to params, and back."""

from combs_jax.convert.families import Family, register_family
from combs_jax.convert.hf import from_tensors, to_tensors
from combs_jax.convert.loading import load, load_spec, load_tokenizer
from combs_jax.convert.saving import save

__all__ = ["Family", "from_tensors", "load", "load_spec", "load_tokenizer", "register_family", "save", "to_tensors"]
