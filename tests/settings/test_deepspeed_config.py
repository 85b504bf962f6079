"""DeepSpeed's JSON and Accelerate's YAML, as people write them."""

import argparse
import json
import logging
import re
import subprocess
import sys
from pathlib import Path
from tempfile import gettempdir

import numpy
import pytest
import torch

import zero_core
from accelerate_zero._launch import _normalised
from accelerate_zero._plugin import launch_settings
from accelerate_zero._yaml import read_yaml
from tests.support.harness import Tower
from zero_core import ZeroConfig, ZeroError, adapter
from zero_core._settings import _keys
from zero_core.adapter import deepspeed_files

TEXT = """{
  "bf16": {"enabled": true},
  "fp16": {"enabled": "auto", "loss_scale": 0},
  "gradient_clipping": 0.5,
  "gradient_accumulation_steps": 4,
  "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "reduce_bucket_size": 2e8}
}
"""
MEANING = ZeroConfig(
    stage=3, param_dtype=torch.bfloat16, offload_params=True, gradient_clipping=0.5, gradient_accumulation_steps=4
)
SPELLINGS = {
    "as is": TEXT.encode(),
    "byte-order mark and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "single quotes": TEXT.replace('"', "'").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "no-break spaces in cp1252": TEXT.replace(" ", "\xa0").encode("cp1252"),
    "a comment in Shift JIS": ("// 設定、表\n" + TEXT).encode("shift_jis"),
    "a comment left open": (TEXT + "/* the end").encode(),
    "upper case": TEXT.upper().replace("TRUE", '"True"').encode(),
    "quoted numbers": re.sub(r": ([\d.e]+)", r': " \1"', TEXT).encode(),
    "Python's True, and unquoted words": TEXT.replace("true", "True").replace('"cpu"', "cpu").encode(),
    "whole floats": TEXT.replace("3", "3.0").replace("4", "4e0").encode(),
    "comments and commas": TEXT.replace("{\n", '{ // a "note", é\n # more\n /* and, }\nmore */')
    .replace("8}", "8,},")
    .encode("cp1252"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_mean_the_same(spelling, tmp_path):
    (path := tmp_path / "ds.json").write_bytes(SPELLINGS[spelling])
    config = ZeroConfig.from_deepspeed(path)
    assert config.replace(sections=MEANING.sections) == MEANING
    assert (config.sections.precision, config.source) == ("bf16", str(path))


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ({}, {"stage": 1, "param_dtype": None}),
        ({"zero_optimization": {"stage": 0}}, {"stage": 1}),
        (
            {"zero_optimization": {"stage": "auto"}, "gradient_clipping": "auto"},
            {"stage": 2, "gradient_clipping": None},
        ),
        ({"zero_optimization": {"stage": 2, "cpu_offload": "true"}}, {"offload_optimizer": True}),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {"offload_params": False}),
        ({"zero_optimization": {"offload_optimizer": {"device": "none"}}}, {"offload_optimizer": False}),
        (
            {"fp16": {"enabled": 1}, "communication_data_type": "fp32"},
            {"param_dtype": torch.half, "reduce_dtype": torch.float},
        ),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {"param_dtype": torch.float32}),
        ({"amp": {"enabled": False}, "gradient_clipping": 0, "_comment": "mine"}, {"gradient_clipping": None}),
        ({"gradient_clipping": True}, {"gradient_clipping": 1}),
        ({"gradient_clipping": -1}, {"gradient_clipping": None}),
        ({"gradient_clipping": float("inf")}, {"gradient_clipping": None}),
        ({"gradient_accumulation_steps": numpy.int64(2)}, {"gradient_accumulation_steps": 2}),
        ({"zero_optimization": True}, {"stage": 1}),
        ({"zero_optimization": False}, {"stage": 1}),
        ({"zero_optimization": {"stage": 0, "cpu_offload": True}}, {"offload_optimizer": False}),
        ({"zero_optimization": {"stage": 0, "offload_optimizer": {"device": "nvme"}}}, {"offload_optimizer": False}),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "nvme"}}}, {"offload_params": False}),
        ({"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "nvme"}}}, {"offload_path": gettempdir()}),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 4}}, {"device_mesh": (-1, 4)}),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": -1}}, {"device_mesh": None}),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 3}}, {"device_mesh": None}),
        ({"zero_optimization": {"stage": 2, "mics_shard_size": 4}}, {"device_mesh": None}),
        (
            {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
            {"master_weights": False},
        ),
        (
            {"pipeline": {"stages": 2}, "sequence_parallel_size": 1, "data_efficiency": {"seed": 1}},
            {"stage": 1},
        ),
    ],
)
def test_readings(given, fields, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    config = ZeroConfig.from_deepspeed(given)
    assert {name: getattr(config, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"zero_optimization": {"stag": 2}}', "unknown key .* Did you mean 'zero_optimization.stage'"),
        ('{"fp16": {"gradient_clipping": 2}}', "Did you mean 'gradient_clipping'"),
        ('{"zero_optimization": {"stage": 4}}', "stage must be a whole number from 0 to 3, not 4"),
        ('{"zero_optimization": {"stage": true}}', "stage must be a whole number"),
        ('{"zero_optimization": 2}', "zero_optimization must be an object"),
        ('{"gradient_clipping": "1,5"}', "gradient_clipping must be a number of at least 0, not '1,5'"),
        ('{"gradient_clipping": NaN}', "gradient_clipping must be a number"),
        ('{"bf16": {"enabled": "ture"}}', "bf16.enabled must be true, false or"),
        ('{"bf16": {"enabled": true}, "fp16": {"enabled": true}}', "both true"),
        ('{"quantization": {"enabled": true}}', "quantization is not supported"),
        ('{"sequence_parallel_size": 2}', "only with torch's own"),
        ('{"bf16": {"bf16_master_weights_and_grads": true}}', "Set both"),
        ('{"optimizer": {"type": "Lamb", "params": {"max_grad_norm": 1}}}', "Set gradient_clipping instead"),
        ('{"optimizer": {"type": "Muon", "params": {"per_head_muon": true}}}', "per_head_muon cannot be True"),
        ('{"tensor_parallel": {"autotp_size": 2}}', "only with torch's own"),
        ('{"optimizer": {"type": "OneBitAdam"}}', "make the optimizer in the script"),
        ('{"optimizer": {"type": "Adam", "params": {"weight_dacay": 0}}}', "Did you mean 'weight_decay'"),
        (
            '{"optimizer": {"type": "Adam", "params": {"lr": "fast"}}}',
            "params.lr cannot be 'fast'. It must be a number",
        ),
        ('{"optimizer": {"type": "Adam", "params": {"lr": NaN}}}', "params.lr cannot be nan"),
        ('{"bf16": {"enabled": true}, "BF16": {"enabled": false}}', "sets 'bf16' twice"),
        ('{"bf16":\n“on”}', "not valid JSON: .* at line 2, column 1.*straight double quotes"),
        ('{"gradient_clipping": 1,5\n}', "not valid JSON"),
        ('{"gradient_clipping": 1', "not valid JSON: .* at the end of the file"),
        ("// only a comment", "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "the top level must be an object"),
        ('{"aio": ' + "[" * 50 + "]" * 50 + "}", "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        (" " * 300_000, "too large"),
    ],
    ids=lambda value: value[:40],
)
def test_refusals_name_the_file_and_the_cause(text, message, tmp_path):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(ValueError, match=f"ds.json.*{message}"):
        ZeroConfig.from_deepspeed(path)


def test_one_notice_lists_what_is_not_needed(caplog):
    with caplog.at_level(logging.INFO, "plain_zero"):
        ZeroConfig.from_deepspeed({"steps_per_print": 5, "zero_optimization": {"stage": 2, "overlap_comm": True}})
    assert caplog.messages == [
        "plain-zero: the DeepSpeed config: not needed here, so ignored: steps_per_print, overlap_comm"
    ]


def test_the_notice_says_what_runs_differently_and_leaves_out_what_the_caller_honours(caplog):
    quantised = {"stage": 3, "zero_quantized_weights": True, "zero_quantized_gradients": True}
    with caplog.at_level(logging.INFO, "plain_zero"):
        adapter.deepspeed_files.read(
            {"steps_per_print": 5, "zero_optimization": quantised}, honoured=["steps_per_print"]
        )
    assert caplog.messages == ["plain-zero: the DeepSpeed config: weights and gradients travel exact, not quantised"]


def test_one_warning_lists_what_deepspeed_ignores_with_the_likely_meaning():
    given = {"zero_optimisation": {"stage": 3}, "stage": 2, "max_grad_norm": 0.5, "seed": 1, "_comment": "mine"}
    given["optimizer"] = {"type": "Muon", "eps": 1, "params": {"momentun": 0.5}}
    with pytest.warns(UserWarning) as caught:
        config = ZeroConfig.from_deepspeed(given)
    assert (config.stage, config.gradient_clipping, config.sections.optimizer.params) == (1, None, {})
    assert [str(each.message) for each in caught] == [
        "plain-zero: the DeepSpeed config: these keys have no effect, here or in DeepSpeed: "
        "'zero_optimisation' (Did you mean 'zero_optimization'?), 'stage' (Did you mean 'zero_optimization.stage'?), "
        "'max_grad_norm' (Did you mean 'gradient_clipping'?), 'seed', "
        "'optimizer.eps' (Did you mean 'optimizer.params.eps'?), "
        "'optimizer.params.momentun' (Did you mean 'momentum'?)."
    ]


def test_an_unquoted_word_hides_nothing_after_it(tmp_path):
    (path := tmp_path / "ds.json").write_text(
        '{a: False, b: my run // c\n d: logs/1 e: 1. "f": [None, 1e-4], g: 2 h: 3}'
    )
    expected = {"a": False, "b": "my run", "d": "logs/1", "e": 1, "f": [None, 1e-4], "g": 2, "h": 3}
    assert adapter.deepspeed_files.read_json(path) == expected


def test_the_scripts_mesh_wins_over_mics_shard_size():
    config = {"zero_optimization": {"stage": 3, "mics_shard_size": 4}}
    assert adapter.make_config(config, device_mesh=(2, 4)).device_mesh == (2, 4)


@pytest.mark.filterwarnings("error")
def test_what_programs_put_into_a_dict():
    """They write out every option, with None, "auto" or a neutral value where it is off."""
    offload = {"device": "none", "nvme_path": None, "pin_memory": True}
    zero = {"stage": 3, "offload_param": offload, "offload_optimizer": offload, "stage3_max_live_parameters": "auto"}
    zero |= {"zero_hpz_partition_size": 1, "zero_quantized_weights": False, "reduce_bucket_size": 5e8}
    config = ZeroConfig.from_deepspeed(
        {
            "zero_optimization": zero,
            "steps_per_print": float("inf"),
            "bfloat16": {"enabled": True, "loss_scale_window": 100},
            "hybrid_engine": {"enabled": True, "max_out_tokens": 512},
            "tensor_parallel": {"autotp_size": 1},
            "data_types": {"grad_accum_dtype": None},
            "compile": {"deepcompile": False},
            "dataloader_drop_last": True,
            "optimizer": {"type": "AdamW", "params": {"lr": numpy.float32(0.5), "betas": (0.9, 0.95)}},
        }
    )
    assert (config.stage, config.param_dtype, config.offload_params) == (3, torch.bfloat16, False)
    assert config.sections.optimizer.params == {"lr": 0.5, "betas": [0.9, 0.95]}


def test_the_docs_name_every_key():
    page = (Path(__file__).parents[2] / "docs" / "deepspeed-config.md").read_text()
    names = {key.rpartition(".")[2].removeprefix("stage3_") for key in _keys.ALL}
    assert not {name for name in names if not re.search(rf"[`.]{name}`", page)}


def test_shard_refuses_what_only_a_framework_applies():
    config = ZeroConfig.from_deepspeed({"gradient_clipping": 1})
    with pytest.raises(ZeroError, match=r"only Lightning and Accelerate.*gradient_clipping=None"):
        zero_core.shard(Tower(), config=config)
    zero_core.shard(Tower(), config=config, gradient_clipping=None).detach()


def scaler_for(**fp16):
    return adapter.deepspeed_files.LossScaler("cpu", **ZeroConfig.from_deepspeed({"fp16": fp16}).sections.scaler)


def scales(scaler, steps):
    """The scale after each step, where "x" is one that overflows."""
    optimizer, seen = torch.optim.SGD([param := torch.ones(1, requires_grad=True)]), []
    for step in steps:
        before = param.item()
        scaler.scale(param * (torch.inf if step == "x" else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (param.item() == before) == (step == "x")
        seen.append(scaler.get_scale())
    return seen


@pytest.mark.parametrize(
    ("fp16", "steps", "expected"),
    [  # worked out from DynamicLossScaler in DeepSpeed 0.20.3
        ({}, "x.xx.....xx", [16, 16, 8, 4, 4, 4, 8, 8, 16, 16, 8]),
        ({"hysteresis": 1}, "x.x", [8, 8, 4]),
        ({"consecutive_hysteresis": True}, "x.x.xx", [16, 16, 16, 16, 16, 8]),
        ({"min_loss_scale": 6}, "xxx", [16, 8, 6]),
        ({"loss_scale": 128}, "xxx....", [128] * 7),
    ],
)
def test_loss_scales_follow_deepspeed_across_a_resume(fp16, steps, expected):
    fp16 = {"initial_scale_power": 4, "loss_scale_window": 2} | fp16
    for stop in range(len(steps)):
        first, second = scaler_for(**fp16), scaler_for(**fp16)
        seen = scales(first, steps[:stop])
        second.load_state_dict(first.state_dict())
        assert seen + scales(second, steps[stop:]) == expected


def test_loss_scale_defaults_and_the_least_scale():
    assert scales(scaler_for(enabled=True), "." * 1001)[-2:] == [2**16, 2**17]
    with pytest.raises(ZeroError, match=r"loss scale of 1, and fp16.min_loss_scale.*use bf16"):
        scales(scaler_for(initial_scale_power=1), "xxx")


def test_the_state_of_torchs_scaler_loads_and_ours_loads_into_it():
    ours, stock = scaler_for(loss_scale_window=3), torch.amp.GradScaler("cpu", init_scale=64)
    scales(stock, ".....")
    ours.load_state_dict(stock.state_dict())
    assert scales(ours, ".xx") == [128, 128, 64]
    stock.load_state_dict(ours.state_dict())
    assert scales(stock, "....") == [64, 64, 64, 128]


@pytest.mark.parametrize(
    ("bf16", "skips"),
    [
        ({"enabled": True, "check_grad_overflow": True}, True),
        ({"enabled": "auto", "check_grad_overflow": True}, True),
        ({"enabled": False, "check_grad_overflow": True}, False),
        ({"enabled": True, "check_grad_overflow": False}, False),
        ({"enabled": True, "check_overflow": True}, False),
    ],
)
def test_check_grad_overflow_reaches_the_engine(bf16, skips):
    config = adapter.for_engine(ZeroConfig.from_deepspeed({"bf16": bf16}), "bf16", torch.device("cpu"))
    assert config.sections.skips_overflow is skips


def from_yaml(tmp_path, content, **flags):
    (path := tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = launch_settings(read_yaml(path), path, argparse.Namespace(**flags), tmp_path)
    return ZeroConfig.from_deepspeed(settings["deepspeed"])


def test_yaml(tmp_path):
    text = 'Mixed_Precision: no\nnum_processes: "2"\ndeepspeed_config:\n  ZERO_STAGE: "3"\n  gradient_clipping: none\n'
    text += "  offload_optimizer_device: CPU\n  zero3_init_flag: true\n"
    config = from_yaml(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (config.stage, config.offload_optimizer, config.gradient_clipping) == (3, True, None)
    tree = read_yaml(tmp_path / "a.yaml")
    del tree["deepspeed_config"]
    assert _normalised(tree, "a.yaml") == {"mixed_precision": "no", "num_processes": 2}
    assert from_yaml(tmp_path, "deepspeed_config:\n  zero_stage: 3", zero_stage=1).stage == 1

    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, "gradient_clipping": "auto"}))
    text = "deepspeed_config:\n  deepspeed_config_file: ds.json\n  gradient_clipping: 0.5\n"
    assert (from_yaml(tmp_path, text).stage, from_yaml(tmp_path, text).gradient_clipping) == (3, 0.5)
    with pytest.warns(UserWarning, match=r"a.yaml.*here or in Accelerate: 'zero_stag' \(Did you mean 'zero_stage'"):
        assert from_yaml(tmp_path, "deepspeed_config:\n  zero_stag: 3").stage == 2
    for bad, message in [
        (text + "  zero_stage: 2", r"zero_stage is 3 in ds.json, but 2 in .*a.yaml"),
        ("deepspeed_config:\n\tzero_stage: 2", "not valid YAML"),
        ("deepspeed_config:\n  zero_stage: 2\n  ZERO_STAGE: 3", "a.yaml.*sets 'zero_stage' twice"),
        ("- " * 100_000, "nested too deeply"),
        ("deepspeed_config: 2", "indented under deepspeed_config"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)), "nested too deeply"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_yaml(tmp_path, bad)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "größe", "ÀÉÎÕÜ", "“±½™©”"])
def test_text_beyond_ascii_is_read_as_it_was_written(name, encoding, tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(f"deepspeed_config_file: {name}.json".encode(encoding))
    assert read_yaml(path) == {"deepspeed_config_file": f"{name}.json"}


def test_importing_the_core_leaves_the_slow_libraries_for_later():
    program = "import sys, zero_core.adapter; print({'pydantic', 'huggingface_hub'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_a_trailing_comma_may_be_all_that_is_left_in_brackets(tmp_path):
    (path := tmp_path / "ds.json").write_text('{"bf16": { /* "enabled": true */, }, "_tags": [ , ], "_text": "{,}"}')
    assert deepspeed_files.read_json(path) == {"bf16": {}, "_tags": [], "_text": "{,}"}
