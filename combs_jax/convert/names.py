"""Where each weight stands in a Hugging Face checkpoint. Export reads the same table backwards."""

import re
from collections import defaultdict
from collections.abc import Iterable

from combs_jax.convert.families import FAMILIES
from combs_jax.errors import CombsError
from combs_jax.params import weight_table
from combs_jax.spec import ArchSpec

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head"

_OUTER = {"embed": "embed_tokens", "final_norm": "norm"}
_LAYER = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attn_out_norm": "post_self_attn_layernorm",
    "mlp_out_norm": "post_mlp_layernorm",
}
_IGNORABLE = re.compile(
    r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)$|(vision_tower|vision_model|multi_modal_projector|connector)\.)"
)


def tensor_name(path: str, family: str | None, prefix: str = "model.", head: str = HEAD) -> str:
    """The checkpoint's name for the weight at `path`, such as "layers.0.q_bias"."""
    layer, _, name = path.rpartition(".")
    name, suffix = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
    if name == "head":
        return f"{head}.{suffix}"
    own = FAMILIES[family].names if family in FAMILIES else {}
    module = own.get(name) or (_LAYER if layer else _OUTER)[name]
    return f"{prefix}{layer}{'.' * bool(layer)}{module}.{suffix}"


def layout(spec: ArchSpec, family: str | None, prefix: str = "model.", head: str = HEAD) -> dict[str, list[str]]:
    """The paths of the weights in each tensor. A fused tensor holds several, stacked by rows in this order."""
    tensors = defaultdict(list)
    for path in weight_table(spec):
        tensors[tensor_name(path, family, prefix, head)].append(path)
    return dict(tensors)


def find_prefix(names: Iterable[str], embedding: str = EMBEDDING) -> str:
    """What stands before the names of the text stack."""
    found = sorted(
        name.removesuffix(embedding) for name in names if name.endswith(embedding) and not is_ignorable(name)
    )
    if not found:
        raise CombsError(f"the checkpoint lacks the tensor model.{embedding}, under that or any other prefix")
    if len(found) > 1:
        raise CombsError(f"the checkpoint holds several decoders; choose one with prefix=, from {found}")
    return found[0]


def find_head(names: Iterable[str], prefix: str) -> str:
    """The head's module: the one that stands nearest above the text stack."""
    modules = [name.removesuffix(".weight") for name in names if name.endswith(f"{HEAD}.weight")]
    return max((module for module in modules if prefix.startswith(module.removesuffix(HEAD))), key=len, default=HEAD)


def is_ignorable(name: str) -> bool:
    return _IGNORABLE.search(name) is not None
