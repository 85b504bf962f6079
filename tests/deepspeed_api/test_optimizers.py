"""DeepSpeed's optimizers and schedules, against values recorded from DeepSpeed."""

import copy
import importlib
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from deepspeed_zero.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed_zero.ops.lamb import FusedLamb
from deepspeed_zero.ops.lion import FusedLion
from deepspeed_zero.runtime import lr_schedules

import deepspeed_zero
import zero_core
from deepspeed_zero._optimizers import optimizer_from
from deepspeed_zero._schedulers import scheduler_from
from tests.support import deepspeed_optimizers as cases
from tests.support.ranks import DEVICE
from zero_core import ZeroConfig, adapter
from zero_core._optim.sharded_optimizer import CONVERTED
from zero_core.adapter import deepspeed_files

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED = json.loads((FIXTURES / "deepspeed-optimizers" / "recorded.json").read_text())
LAMB = cases.ADAM | {"max_coeff": 0.8, "min_coeff": 0.7}


def section_of(kind, section):
    return getattr(ZeroConfig.from_deepspeed({kind: section}).sections, kind)


def built(section, device="cpu"):
    model = cases.Weights().to(device)
    return model, optimizer_from(section_of("optimizer", section), model.groups(), model, "ds.json")


def assert_close(actual, expected, tolerance=2e-5):
    for name, tensors in expected.items():
        # torch's Adagrad and DeepSpeed's have different names for their one tensor of state.
        ours = {"exp_avg_sq" if key == "sum" else key: values for key, values in actual[name].items()}
        assert ours.keys() == tensors.keys()
        for key, values in tensors.items():
            assert ours[key] == pytest.approx(values, rel=tolerance, abs=tolerance), (name, key)


def deepspeed_class(name):
    (module,) = (module for module, names in cases.CLASSES.items() if name in names)
    return getattr(importlib.import_module(f"deepspeed_zero.{module}"), name)


def as_json(value):
    return json.loads(json.dumps(value))


def test_constructors_groups_and_flags_are_deepspeeds():
    assert {name: as_json(cases.signature(deepspeed_class(name))) for name in RECORDED["signatures"]} == (
        RECORDED["signatures"]
    )
    for name, defaults in RECORDED["defaults"].items():
        (group,) = deepspeed_class(name)(cases.Weights().parameters()).param_groups
        assert as_json({key: value for key, value in group.items() if key != "params"}) == defaults
    assert cases.tuning_arguments(lr_schedules) == RECORDED["tuning arguments"]


@pytest.mark.parametrize("name", cases.OPTIMIZERS)
def test_optimizer_of_a_config(name):
    """As `initialize` builds it, and as the frameworks do."""
    model, optimizer = built(cases.OPTIMIZERS[name])
    other = cases.Weights()
    section = section_of("optimizer", cases.OPTIMIZERS[name])
    for pair in (
        (model, optimizer),
        (other, deepspeed_files.build_optimizer(section, other.groups(), {}, None, [other])),
    ):
        cases.train(*pair)
        assert_close(cases.outcome(*pair), RECORDED["optimizers"][name])


@pytest.mark.parametrize(
    ("cls", "options", "like"),
    [
        ("DeepSpeedCPUAdam", {}, "adam"),
        ("DeepSpeedCPUAdam", {"adamw_mode": False}, "adam with l2"),
        ("DeepSpeedCPULion", {}, "lion"),
        ("DeepSpeedCPUAdagrad", {}, "adagrad"),
    ],
)
def test_cpu_classes_and_their_copies(cls, options, like):
    model = cases.Weights()
    params = {key: value for key, value in cases.OPTIMIZERS[like]["params"].items() if key != "adam_w_mode"}
    optimizer = deepspeed_class(cls)(model.groups(), **params | options)
    cases.train(model, optimizer, range(2))
    model, optimizer = copy.deepcopy((model, optimizer))
    cases.train(model, optimizer, range(2, 4))
    assert_close(cases.outcome(model, optimizer), RECORDED["optimizers"][like])


def lamb_by_the_element(
    lr, betas, eps, weight_decay, max_coeff, min_coeff, bias_correction=True, eps_inside_sqrt=False
):
    """DeepSpeed has Lamb only for CUDA, so this works its formula out in Python's floats."""
    result = {}
    for name, param in cases.Weights().named_parameters():
        decay = 0 if name in ("wide", "bias") else weight_decay
        weights = param.flatten().tolist()
        means = squares = [0.0] * len(weights)
        for step in range(1, 5):
            grads = [(1 + step) * math.cos(w * (1 + step)) for w in weights]
            means = [betas[0] * m + (1 - betas[0]) * g for m, g in zip(means, grads)]
            squares = [betas[1] * v + (1 - betas[1]) * g * g for v, g in zip(squares, grads)]
            roots = [math.sqrt(v + eps) if eps_inside_sqrt else math.sqrt(v) + eps for v in squares]
            updates = [m / root + decay * w for m, root, w in zip(means, roots, weights)]
            ratio = max(min(math.hypot(*weights) / math.hypot(*updates), max_coeff), min_coeff)
            size = lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step) if bias_correction else lr
            weights = [w - size * ratio * update for w, update in zip(weights, updates)]
        result[name] = {"weight": weights, "exp_avg": means, "exp_avg_sq": squares}
    return result


@pytest.mark.parametrize("options", [{}, {"bias_correction": False, "max_coeff": 10}, {"eps_inside_sqrt": True}])
def test_lamb(options):
    model, optimizer = built({"type": "Lamb", "params": LAMB | options})
    cases.train(model, optimizer)
    assert_close(cases.outcome(model, optimizer), lamb_by_the_element(**LAMB | options))
    assert len(optimizer.get_lamb_coeffs()) == len(cases.SHAPES)


def test_zeros_neither_stop_lamb_nor_move_lion():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.tensor([1.0, 0.0])
    (lamb := FusedLamb([weight], lr=0.5)).step()
    assert (weight.tolist(), lamb.get_lamb_coeffs()) == (pytest.approx([-0.5, 0], abs=1e-5), [1])
    FusedLion([weight], lr=0.5).step()
    assert weight.tolist() == pytest.approx([-1, 0], abs=1e-5)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", ["adam", "adam with l2", "adam uncorrected", "lion", "muon", "lamb"])
def test_sharded_and_resumed(name, stage, offload):
    section = cases.OPTIMIZERS.get(name) or {"type": "Lamb", "params": LAMB}
    saved = None
    for steps in range(2), range(2, 4):
        model, optimizer = built(section, DEVICE)
        engine = zero_core.shard(model, optimizer, stage=stage, offload_optimizer=offload, resident_fraction=0)
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        cases.train(model, optimizer, steps)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    how = {"lion": "own code (elementwise)", "muon": "own code (tensorwise)", "lamb": "own code (tensorwise)"}
    description = CONVERTED[id(optimizer)].describe()
    assert how[name] in description if name in how else "own code" not in description
    expected = lamb_by_the_element(**LAMB) if name == "lamb" else RECORDED["optimizers"][name]
    in_16_bits = name == "muon" and DEVICE == "cuda" and not offload  # The record is of an iteration in fp32.
    assert_close(cases.outcome(model, optimizer), expected, 3e-2 if in_16_bits else 2e-5)
    engine.detach()


@pytest.mark.ranks(2)
def test_initialize_with_mics_shard_size():
    config = {"zero_optimization": {"stage": 3, "mics_shard_size": 1}, "gradient_clipping": 0}
    model, config["optimizer"] = cases.Weights(), cases.OPTIMIZERS["lion"]
    engine = deepspeed_zero.initialize(model=model, model_parameters=model.groups(), config=config)[0]
    for step in range(4):
        engine.backward(engine(step))
        engine.step()
    assert adapter.engine_of(model).config.device_mesh == (-1, 1)
    assert_close(cases.outcome(model, engine.basic_optimizer), RECORDED["optimizers"]["lion"])


@pytest.mark.parametrize(("cls", "state_dtype"), [(FusedAdam, torch.bfloat16), (DeepSpeedCPUAdam, torch.float32)])
def test_unsharded_16_bit_weights_are_updated_in_fp32(cls, state_dtype):
    weight = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.full_like(weight, 3)
    (optimizer := cls([weight], lr=0.25)).step()
    assert weight.tolist() == [0.75] * 3
    assert optimizer.state[weight]["exp_avg"].equal(torch.full((3,), 0.3).to(state_dtype))


def test_fused_adam_goes_on_from_the_state_of_torchs_adamw_and_from_deepspeeds_counters():
    model = cases.Weights()
    first = torch.optim.AdamW(model.groups(), **cases.ADAM)
    cases.train(model, first, range(2))
    saved = first.state_dict()
    for state in saved["state"].values():
        state["step"] = 2
    (second := FusedAdam(model.groups())).load_state_dict(saved)
    cases.train(model, second, range(2, 4))
    assert_close(cases.outcome(model, second), RECORDED["optimizers"]["adam"])


def test_refusals():
    with pytest.raises(RuntimeError, match="FusedAdam has no AMSGrad"):
        FusedAdam(cases.Weights().parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="set gradient_clipping"):
        FusedLamb(cases.Weights().parameters(), max_grad_norm=1)
    with pytest.raises(ValueError, match="a parameter that is in no model"):
        optimizer_from(section_of("optimizer", {"type": "Muon"}), cases.Weights().parameters(), cases.Weights(), None)
    with pytest.raises(ValueError, match=r'ds.json: lr of adam is "auto"'):
        built({"type": "Adam", "params": {"lr": "auto"}})
    for section, message in [
        ({"type": "OneCycle", "params": {"cycle_min_lr": 1}}, "needs scheduler.params.cycle_max_lr"),
        ({"type": "WarmupLR", "params": {"warmup_max_lr": [1]}}, "1 values, but the optimizer has 2 parameter groups"),
    ]:
        with pytest.raises(ValueError, match=f"ds.json.*{message}"):
            scheduler_from(section_of("scheduler", section), cases.two_groups(), "ds.json")


def flat(rows):
    return [value for row in rows for value in row]


@pytest.mark.parametrize("name", cases.SCHEDULES)
def test_schedule_of_a_config(name):
    optimizer = cases.two_groups()
    scheduler = scheduler_from(section_of("scheduler", cases.SCHEDULES[name]), optimizer, None)
    assert flat(cases.follow(optimizer, scheduler)) == pytest.approx(flat(RECORDED["schedules"][name]), rel=1e-7)
    assert scheduler.get_last_lr() == [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("name", ["warmup", "decay", "cosine", "range", "cycle with decay"])
def test_a_frameworks_schedule_goes_on_from_deepspeeds_state(name):
    optimizer = cases.two_groups()
    scheduler = deepspeed_files.build_scheduler(section_of("scheduler", cases.SCHEDULES[name]), optimizer, {}, None)
    scheduler.load_state_dict({"last_batch_iteration": 4})  # after five updates
    expected = RECORDED["schedules"][name]
    assert scheduler.get_last_lr() == pytest.approx(expected[5][::3])
    assert flat(cases.follow(optimizer, scheduler, 11)[1:]) == pytest.approx(flat(expected[6:]), rel=1e-7)
    assert scheduler.state_dict() == {"last_batch_iteration": 15}
    scheduler.step(2)
    assert scheduler.get_lr() == pytest.approx(expected[3][::3])


def test_the_last_releases_scheduler_goes_on():
    stored = torch.load(FIXTURES / "release-0.1.0" / "schedule.pt")
    optimizer = torch.optim.SGD([torch.ones(1)], lr=2)
    loaded = deepspeed_files.build_scheduler(section_of("scheduler", stored["section"]), optimizer, {}, None)
    loaded.load_state_dict(stored["state"])
    for scheduler in loaded, pickle.loads(stored["object"]):
        for expected in stored["rates"][5:]:
            scheduler.step()
            assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(expected, rel=1e-12)


def test_a_scripts_own_schedule_derived_from_warmup_and_a_rate_that_is_a_tensor():
    class Halving(lr_schedules.WarmupLR):
        def _get_gamma(self):
            if self.last_batch_iteration < self.warmup_num_steps:
                return self.inverse_log_warm_up * math.log(self.last_batch_iteration + 1)
            return 0.5 ** (self.last_batch_iteration - self.warmup_num_steps)

    optimizer = FusedAdam([torch.ones(1)], lr=(rate := torch.tensor(8.0)))
    scheduler, rates = Halving(optimizer, warmup_num_steps=2), []
    for _ in range(5):
        scheduler.step()
        rates.append(rate.item())
    assert rates == [0, 8, 8, 4, 2]
