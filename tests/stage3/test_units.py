"""Which modules are gathered whole."""

import pytest
from torch import nn

from tests.support.harness import Block
from zero_core import ZeroConfig
from zero_core._stage3.units import find_units


class Listed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    ("inside", "is_one_unit"),
    [
        pytest.param(lambda: [nn.Linear(13, 13), nn.Dropout(), nn.Dropout()], True, id="diffusers' to_out"),
        pytest.param(lambda: [Block(), nn.Linear(13, 13)], True, id="T5's unlike layers"),
        pytest.param(lambda: [Block(), nn.Linear(13, 13), Block()], False, id="a stage of blocks, or experts"),
    ],
)
def test_a_block_is_split_only_where_it_repeats_a_layer(inside, is_one_unit):
    model = Listed(Listed(*inside()), Listed(*inside()))
    units = [module for module, whole in find_units(model, ZeroConfig(stage=3)) if whole]
    assert units == [unit for block in model.layers for unit in ([block] if is_one_unit else block.layers)]
