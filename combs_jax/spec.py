"""What a model computes: its sizes and architectural switches, and nothing about files or devices."""

import dataclasses
import functools
import math
from collections import Counter
from typing import Any, Literal, get_args

from combs_jax.errors import CombsError, whole_number

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
RopeKind = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "divided"]
PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")

MAX_LAYERS = 1024
MAX_LENGTH = 2**24  # positions are exact in float32 up to here
SIZE_LIMITS = {
    "vocab_size": 2**22,
    "hidden_size": 2**17,
    "intermediate_size": 2**19,
    "num_heads": 2**10,
    "num_kv_heads": 2**10,
    "head_dim": 2**11,
}


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise CombsError(f"{name} {value!r} is not implemented; the choices are {', '.join(map(str, choices))}")


def _check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CombsError(f"{name} must be a positive number, not {value!r}")


def _describe(spec: Any, **shown: str) -> str:
    """A dataclass's fields, without those at their defaults."""
    fields = [f.name for f in dataclasses.fields(spec) if getattr(spec, f.name) != f.default]
    listed = ", ".join(f"{name}={shown.get(name) or repr(getattr(spec, name))}" for name in fields)
    return f"{type(spec).__name__}({listed})"


@dataclasses.dataclass(frozen=True, repr=False)
class Rope:
    """Rotary embeddings over the first `dims` dimensions of each head."""

    theta: float
    dims: int
    kind: RopeKind = "default"
    factor: float = 1.0
    original_length: int = 0  # the length before scaling: dynamic, llama3, yarn, longrope
    attention_factor: float = 1.0  # multiplies cos and sin
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    divisors: tuple[float, ...] = ()  # one a frequency: "divided", and longrope up to `original_length`
    long_divisors: tuple[float, ...] = ()  # longrope beyond it

    def __post_init__(self) -> None:
        for name in ("divisors", "long_divisors"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        _check_choice("RoPE kind", self.kind, get_args(RopeKind))
        if whole_number("the rotated width", self.dims, 2) % 2:
            raise CombsError(f"RoPE rotates pairs, so it cannot cover {self.dims} dimensions of a head")
        for name in (
            "theta",
            "factor",
            "attention_factor",
            "low_freq_factor",
            "high_freq_factor",
            "beta_fast",
            "beta_slow",
        ):
            _check_positive(f"RoPE's {name}", getattr(self, name))
        if self.kind in ("dynamic", "llama3", "yarn", "longrope"):
            whole_number("RoPE's original length", self.original_length, 1)
        lists = {"divided": [self.divisors], "longrope": [self.divisors, self.long_divisors]}
        for divisors in lists.get(self.kind, []):
            if len(divisors) != self.dims // 2:
                raise CombsError(
                    f"RoPE over {self.dims} dimensions needs {self.dims // 2} factors, not {len(divisors)}"
                )
            for divisor in divisors:
                _check_positive("each RoPE factor", divisor)

    @property
    def follows_length(self) -> bool:
        """Whether the frequencies depend on how long the row is."""
        return self.kind in ("dynamic", "longrope")

    def __repr__(self) -> str:
        count = f"<{len(self.divisors)} values>"
        return _describe(self, divisors=count, long_divisors=count)


@dataclasses.dataclass(frozen=True, repr=False)
class LayerSpec:
    """What may differ from layer to layer."""

    rope: Rope | None  # None: the layer is not rotated
    window: int | None = None  # how many keys a query sees, its own included; None: all
    kind: Literal["attention"] = "attention"
    mlp: Literal["dense"] = "dense"

    def __post_init__(self) -> None:
        if not isinstance(self.rope, Rope | None):
            raise CombsError(f"a layer's rope must be a Rope or None, not {self.rope!r}")
        _check_choice("layer kind", self.kind, ("attention",))
        _check_choice("MLP kind", self.mlp, ("dense",))
        if self.window is not None:
            whole_number("the sliding window", self.window, 1)

    def __repr__(self) -> str:
        return _describe(self)


@dataclasses.dataclass(frozen=True, repr=False)
class ArchSpec:
    """A decoder's sizes and switches. Frozen and hashable; change it with `dataclasses.replace`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    head: Literal["separate", "tied", "absent"] = "separate"
    activation: Activation = "silu"
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # norms multiply by offset + weight
    pre_norms: bool = True  # a norm before attention and before the MLP
    post_norms: bool = False  # a norm on the output of each
    qk_norm: Literal["head", "full"] | None = None  # over each head, or over all heads together
    biases: tuple[str, ...] = ()  # the projections that have one, and "head"
    embed_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each branch as it joins the residual stream
    attn_scale: float | None = None  # multiplies the scores; None: 1 / sqrt(head_dim)
    attn_softcap: float | None = None
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not all(isinstance(layer, LayerSpec) for layer in self.layers):
            raise CombsError("layers must hold one LayerSpec for each layer")
        for name in self.biases:
            _check_choice("a bias on", name, (*PROJECTIONS, "head"))
        object.__setattr__(self, "biases", tuple(name for name in (*PROJECTIONS, "head") if name in self.biases))
        for name, limit in SIZE_LIMITS.items():
            whole_number(name, getattr(self, name), 1, limit)
        whole_number("the number of layers", len(self.layers), 1, MAX_LAYERS)
        if self.num_heads % self.num_kv_heads:
            raise CombsError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly")
        if any(layer.rope and layer.rope.dims > self.head_dim for layer in self.layers):
            raise CombsError(f"RoPE covers more dimensions than a head's {self.head_dim}")
        _check_choice("activation", self.activation, get_args(Activation))
        _check_choice("head", self.head, ("separate", "tied", "absent"))
        _check_choice("qk_norm", self.qk_norm, ("head", "full", None))
        for name in ("norm_eps", "embed_scale", "residual_scale", "logit_scale"):
            _check_positive(name, getattr(self, name))
        for name in ("attn_scale", "attn_softcap", "logit_softcap"):
            if getattr(self, name) is not None:
                _check_positive(name, getattr(self, name))

    @property
    def score_scale(self) -> float:
        return self.attn_scale or self.head_dim**-0.5

    @functools.cached_property
    def stretching_ropes(self) -> frozenset[Rope]:
        """The RoPEs whose frequencies depend on how long the row is."""
        return frozenset(layer.rope for layer in self.layers if layer.rope and layer.rope.follows_length)

    @functools.cached_property
    def longrope_boundary(self) -> int | None:
        """The length beyond which a row's frequencies all change, if there is one."""
        ropes = (layer.rope for layer in self.layers)
        return next((rope.original_length for rope in ropes if rope and rope.kind == "longrope"), None)

    def __repr__(self) -> str:
        kinds = ", ".join(f"{count} x {layer!r}" for layer, count in Counter(self.layers).items())
        return _describe(self, layers=f"[{kinds}]")
