"""Packed weights and their block formats."""

from combs_jax.quant.packed import FORMATS, Format, Packed

__all__ = ["FORMATS", "Format", "Packed"]
