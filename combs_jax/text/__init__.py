"""Tokenizers and chat templates."""

from combs_jax.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
