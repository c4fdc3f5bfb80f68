"""The `combs-jax` command."""
