"""Which type each matrix of a model takes: one type throughout, or one of llama.cpp's named mixes."""

from combs_jax.errors import CombsError
from combs_jax.quant.packed import FORMATS

MIXES = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")

# For rows that are not whole super-blocks.
_FALLBACK = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def _raised(mix: str, name: str, layer: int, layers: int) -> str | None:
    """The wider type that a mix gives to a sensitive matrix."""
    eighth = layers // 8
    sensitive = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    match mix, name:
        case _, "head":
            return "q6_k"
        case "q4_k_m" | "q5_k_m", "v" | "down" if sensitive:
            return "q6_k"
        case "q4_k_s", "v" | "down" if layer < (4 if name == "v" else eighth):
            return "q5_k"
        case "q3_k_m", "v" | "down" | "o":
            return "q5_k" if layer < {"v": 2, "down": layers // 16, "o": 0}[name] else "q4_k"
        case "q3_k_l", "v" | "down" | "o":
            return "q5_k"
    return None


def choose_kind(mix: str, name: str, width: int, layer: int, layers: int) -> str | None:
    """The key of FORMATS for the matrix `name`, such as "v" or "head". None: its rows fit no block."""
    if mix not in FORMATS and mix not in MIXES:
        raise CombsError(f"unknown quantization {mix!r}; the choices are {', '.join([*FORMATS, *MIXES])}")
    kind = mix if mix in FORMATS else _raised(mix, name, layer, layers) or mix[:4]
    return next((one for one in (kind, _FALLBACK.get(kind)) if one and width % FORMATS[one].block == 0), None)
