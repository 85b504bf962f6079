"""torch.compile as the frameworks switch it on."""

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin
from torch import nn

from accelerate_zero import ZeroPlugin
from tests.support.accelerate_runs import accelerator_for
from tests.support.harness import WIDTH, Tower, adamw, assert_same
from tests.support.ranks import DEVICE

STAGES = pytest.mark.parametrize("stage", [2, 3])


class Sampler(Tower):
    def generate(self, x):
        return nn.functional.dropout(self(x), training=self.training)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x * self.weight


class Shift(Scale):
    def forward(self, x):
        return x + self.weight


def compiling(stage, regional):
    torch.compiler.reset()
    dynamo = TorchDynamoPlugin(backend="eager", use_regional_compilation=regional)
    accelerator = accelerator_for(ZeroPlugin(stage, bucket_mb=0.002, resident_fraction=0), dynamo_plugin=dynamo)
    torch.backends.cuda.matmul.allow_tf32 = False  # Accelerate has switched it on, and later tests use these ranks.
    return accelerator


@pytest.mark.ranks(2)
def test_a_method_that_we_replace_runs_on_the_copy_that_is_compiled_by_region():
    accelerator, x = compiling(3, regional=True), torch.ones(4, WIDTH, device=DEVICE)
    original = Sampler()
    model = accelerator.prepare(original).eval()
    assert original.training and model.to(DEVICE) is model
    assert_same(model.generate(x), model(x))
    accelerator.engine(model).detach()
    if accelerator.is_main_process:  # It no longer waits for the others.
        assert_same(model.generate(x), model(x))


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.parametrize("regional", [False, True])
def test_the_best_weights_load_back_into_the_compiled_model(stage, regional):
    accelerator, original = compiling(stage, regional), Tower()
    model, optimizer = accelerator.prepare(original, adamw(original.parameters()))
    best = accelerator.get_state_dict(model)
    assert best.keys() == Tower().state_dict().keys()
    for state in (best, {name: value.clone() for name, value in model.state_dict().items()}):
        accelerator.backward(model(torch.ones(WIDTH, device=DEVICE)).sum())
        optimizer.step()
        assert not accelerator.get_state_dict(model)["head.bias"].equal(best["head.bias"])
        accelerator.unwrap_model(model).load_state_dict(state)
        assert_same(accelerator.get_state_dict(model), best, 0)


@pytest.mark.ranks(1)
def test_under_mixed_precision_each_class_of_layer_has_its_own_recompile_limit():
    torch.compiler.reset()
    model = nn.Sequential(*[torch.compile(layer, backend="eager") for layer in (Scale(), Shift())])
    model = accelerator_for(ZeroPlugin(2), mixed_precision="bf16").prepare(model)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        assert model(torch.ones(WIDTH, device=DEVICE)).eq(2).all()
