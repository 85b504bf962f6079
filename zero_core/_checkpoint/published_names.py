"""The names and shapes under which transformers stores a model, where they differ from those that it trains with.

A mixture of experts trains one tensor for all the experts of a layer, and is stored with one for each. transformers
knows how to get from one to the other, so it is asked: first without values, then for one layer at a time.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import progress
from .read import Stored

Tensors = dict[str, Tensor]


def as_published(tensors: Tensors, config: str) -> Tensors:
    """The results are read when they are used, like `tensors`. Raises ImportError without transformers."""
    if (convert := _converter(json.loads(config))) is None:
        return tensors
    layers: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        numbered = re.match(r".*?\.\d+\.", name)
        layers.setdefault(numbered[0] if numbered else "", {})[name] = tensor

    @functools.lru_cache(1)
    def converted(layer: str) -> Tensors:
        with progress.uncounted():
            return convert({name: tensor.clone() for name, tensor in layers[layer].items()})

    def read(layer: str, name: str, span: slice) -> Tensor:
        return converted(layer)[name].reshape(-1)[span].clone()

    published: Tensors = {}
    for layer, members in layers.items():
        outlines = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in members.items()}
        unchanged = {id(outline): members[name] for name, outline in outlines.items()}
        for name, outline in convert(outlines).items():
            if id(outline) in unchanged:
                published[name] = unchanged[id(outline)]
            else:
                shape, reader = outline.shape, functools.partial(read, layer, name)
                published[name] = Stored.of(name, shape, outline.new_empty(shape).stride(), outline.dtype, reader)
    return published


def _converter(config: dict[str, Any]) -> Callable[[Tensors], Tensors] | None:
    """None for a model whose code is not in transformers, and is never run here."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    cls = getattr(transformers, config["architectures"][0], None)
    if not isinstance(cls, type) or not issubclass(cls, transformers.PreTrainedModel):
        if config.get("model_type") not in transformers.CONFIG_MAPPING:
            return None
        cls = None  # It is a subclass of the script's own.
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        model = cls(settings) if cls else transformers.AutoModel.from_config(settings)
    return lambda tensors: revert_weight_conversion(model, dict(tensors))
