"""Scoring, perplexity and embeddings in batches. The lm-eval backend is in `harness`, which needs lm-eval."""

from combs_jax.evaluation.documents import Comparison, Perplexity, compare, perplexity
from combs_jax.evaluation.embeddings import sentence_embeddings
from combs_jax.evaluation.scoring import Score, score

__all__ = ["Comparison", "Perplexity", "Score", "compare", "perplexity", "score", "sentence_embeddings"]
