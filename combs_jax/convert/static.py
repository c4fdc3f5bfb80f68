"""A model's static data, its spec and info, as plain JSON values and back."""

import dataclasses
import json
from typing import Any

from combs_jax.errors import CombsError, whole_number
from combs_jax.params import ModelInfo
from combs_jax.spec import MAX_LENGTH, ArchSpec, LayerSpec, Rope


def to_plain(spec: ArchSpec, info: ModelInfo) -> dict[str, Any]:
    """The fields of both in one dict. Layers are mostly alike, so each kind is listed once."""
    kinds = {layer: index for index, layer in enumerate(dict.fromkeys(spec.layers))}
    layers = {"kinds": list(map(dataclasses.asdict, kinds)), "order": [kinds[layer] for layer in spec.layers]}
    fields = {field.name: getattr(part, field.name) for part in (spec, info) for field in dataclasses.fields(part)}
    return json.loads(json.dumps(fields | {"layers": layers}, default=lambda number: number.item()))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def from_plain(plain: dict[str, Any]) -> tuple[ArchSpec, ModelInfo]:
    try:
        fields = _frozen(plain)
        # A field that was added after the file was written takes its default.
        info = ModelInfo(**{f.name: fields.pop(f.name) for f in dataclasses.fields(ModelInfo) if f.name in fields})
        whole_number("the context length", info.context_length, 1, MAX_LENGTH)
        for token in (info.bos_id or 0, info.pad_id or 0, *info.eos_ids):
            whole_number("a special token's id", token, -1)
        layers = fields.pop("layers")
        kinds = [LayerSpec(**one | {"rope": one["rope"] and Rope(**_frozen(one["rope"]))}) for one in layers["kinds"]]
        spec = ArchSpec(layers=tuple(kinds[index] for index in layers["order"]), **fields)
        hash((spec, info))  # they become static data of every compiled program
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise CombsError(f"the stored spec is damaged, or comes from a newer combs_jax ({error!r})") from error
    return spec, info
