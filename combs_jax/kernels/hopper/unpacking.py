"""How one thread reads a run of a weight row, and turns it into the bfloat16 pairs that a tensor core takes."""

from typing import Any

from combs_jax.kernels.hopper.threads import Threads
from combs_jax.quant import Format, Packed
from combs_jax.quant.packed import RUN, SUPER_BLOCK

PIECE = 8  # bfloat16 columns in 16 bytes
BOTH = 0x10001  # repeats a 16-bit number in both halves of a word
BF16_128 = 0x4300  # with a number under 128 in its low bits, this is 128 plus that number


def run_width(weight: Any) -> int:
    """The columns that a thread takes at a time."""
    return RUN if isinstance(weight, Packed) else PIECE


def read_runs(t: Threads, weight: Any, runs: list[Any]) -> list[Any]:
    """The words of some runs, numbered through the whole matrix. Runs 0 and 1, 2 and 3, ... share a super-block."""
    if not isinstance(weight, Packed):
        return [t.load(weight, run, 16) for run in runs]
    form, results = weight.format, []
    scale_bytes = RUN // form.group * form.terms * (1 if form.two_level else 2)
    for index, run in enumerate(runs):
        planes = [
            t.load(plane, run, 4 * bits) if bits < 8 else t.load(plane, run * 2, 16) + t.load(plane, run * 2, 16, 1)
            for bits, plane in zip(form.planes, weight.planes, strict=True)
        ]
        wanted = form.two_level and index % 2 == 0
        factors = t.load(weight.factors, run // (SUPER_BLOCK // RUN), 2 * form.terms) if wanted else []
        results.append((planes, t.load(weight.scales, run, scale_bytes), factors))
    return results


def _group_terms(t: Threads, form: Format, scales: Any, factors: list[Any], group: int) -> list[Any]:
    """A group's scale, and its minimum if it has one, as floats."""
    terms = []
    for term in range(form.terms):
        half = t.from_float16((factors[0] if form.two_level else scales) >> 16 * term)
        byte = group * form.terms + term
        terms.append(half * t.to_float((scales << 24 - 8 * byte) >> 24) if form.two_level else half)
    return terms


def _centred_pair(t: Threads, form: Format, planes: list[list[Any]], pair: int, centre: int) -> Any:
    """Two quants less `centre`, exactly, without a conversion instruction."""
    if form.planes == (8,):  # bfloat16 has room for seven bits; the eighth chooses between taking 128 and 256 away
        word = planes[0][pair // 2] >> 8 * (pair % 2)
        return t.pair_sub(t.mask_xor(word, 0x7F * BOTH, BF16_128 * BOTH), t.mask_xor(word, 0x80 * BOTH, 0x4380 * BOTH))
    total: Any = BF16_128 * BOTH
    low = 0
    for bits, words in zip(form.planes, planes, strict=True):
        word, field = divmod(pair, 16 // bits)
        shift = field * bits - low
        total = t.mask_xor(
            words[word] >> shift if shift >= 0 else words[word] << -shift, (2**bits - 1 << low) * BOTH, total
        )
        low += bits
    return t.pair_sub(total, (BF16_128 + centre) * BOTH)


def unpack_run(t: Threads, weight: Any, runs: list[Any], index: int) -> list[Any]:
    """One of the runs that `read_runs` gave, as pairs of neighbouring columns."""
    if not isinstance(weight, Packed):
        return runs[index]
    form, (planes, (scales,), _), factors = weight.format, runs[index], runs[index - index % 2][2]
    # Centring the quants keeps the offset small, so that rounding it to bfloat16 costs little.
    centre, pairs = 2 ** (sum(form.planes) - 1), []
    for group in range(RUN // form.group):
        scale, *minimum = _group_terms(t, form, scales, factors, group)
        offset = scale * (centre - form.zero) - minimum[0] if minimum else None
        scale, offset = t.pair(scale, scale), None if offset is None else t.pair(offset, offset)
        for pair in range(group * form.group // 2, (group + 1) * form.group // 2):
            quants = _centred_pair(t, form, planes, pair, centre)
            pairs.append(t.pair_mul(quants, scale) if offset is None else t.pair_fma(quants, scale, offset))
    return pairs
