"""The examples and unchanged scripts, started by the real launchers."""

import json
import re
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from tests.support.harness import assert_same
from tests.support.llamas import llama
from tests.support.processes import KERNEL, ROOT, finish, launch, start
from tests.support.ranks import DEVICE, free_port

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these start CPU ranks")
DEEPSPEED_YAML = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: no
num_processes: 2
deepspeed_config:
  deepspeed_multinode_launcher: standard
  offload_optimizer_device: none
  zero3_init_flag: true
  zero_stage: {stage}
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model folder with a tokenizer of bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder, symbols = (
        tmp_path_factory.mktemp("tiny"),
        ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())],
    )
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    torch.manual_seed(0)
    llama(vocab_size=len(symbols), hidden_size=32).save_pretrained(folder)
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 200)
    return folder


def example_options(tiny, out):
    return "--model", tiny, "--data", tiny / "text.txt", "--out", out, "--steps", 6, "--length", 16, "--lr", 0.01


def assert_learned(output, out):
    losses = re.findall(r"([\d.]+) before, ([\d.]+) after", output)
    assert losses and all(float(after) < float(before) for before, after in losses), output
    loaded = AutoPeftModelForCausalLM.from_pretrained(out)
    assert all(param.abs().sum() > 0 for name, param in loaded.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_accelerate_example_under_the_stock_launcher(stage, tiny, tmp_path):
    config = f"examples/configs/zero{stage}_cpu.yaml"
    output = launch(
        "accelerate", "--config_file", config, "examples/accelerate_lora.py", *example_options(tiny, tmp_path)
    )
    assert re.findall("plain-zero: .*", output) == [
        f"plain-zero: stage {stage} on 2 ranks, settings from {config}; AdamW by {KERNEL}"
    ]
    assert "DDP would hold" in output
    assert_learned(output, tmp_path)


@pytest.mark.exhaustive
def test_lightning_example(tiny, tmp_path):
    command = sys.executable, "examples/lightning_lora.py", "--strategy", "zero3", *example_options(tiny, tmp_path)
    assert_learned(finish(start(*command)), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's scheduling policies")
def test_a_script_that_never_destroys_its_group_exits_cleanly():
    output = finish(start("torchrun", "--standalone", "--nproc-per-node", 2, "tests/scripts/abrupt_exit.py"))
    assert output.count("trained") == 2


@pytest.mark.exhaustive
def test_three_adapters_example_under_torchrun(tiny, tmp_path):
    command = "torchrun", "--standalone", "--nproc-per-node", 2, "examples/three_adapters.py", "--stage", 3
    assert_learned(finish(start(*command, *example_options(tiny, tmp_path))), tmp_path)


@pytest.mark.exhaustive
def test_rl_example_under_torchrun(tiny, tmp_path):
    command = "torchrun", "--standalone", "--nproc-per-node", 2, "examples/rl_shared_gpu.py", "--model", tiny
    assert "step 2: " in finish(start(*command, "--out", tmp_path, "--steps", 3, "--samples", 32))
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert all(param.abs().sum() > 0 for name, param in loaded.named_parameters() if "lora_B" in name)


@pytest.mark.exhaustive
def test_tensor_parallel_example_under_torchrun(tiny, tmp_path):
    command = "torchrun", "--standalone", "--nproc-per-node", 4, "examples/tensor_parallel.py"
    output = finish(start(*command, *example_options(tiny, tmp_path)))
    ((before, after),) = re.findall(r"([\d.]+) before, ([\d.]+) after", output)
    assert float(after) < float(before) and (tmp_path / "model" / "config.json").is_file()


@pytest.mark.exhaustive
def test_ray_example_on_a_local_cluster(tiny, tmp_path, monkeypatch):
    pytest.importorskip("ray.train.torch")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    local = "ray.init('local', num_cpus=2, include_dashboard=False, _node_ip_address='127.0.0.1')"
    script = f"import ray, runpy; {local}; runpy.run_path('ray_train.py', run_name='__main__')"
    output = finish(start(sys.executable, "-c", script, *example_options(tiny, tmp_path), cwd=ROOT / "examples"))
    assert_learned(output, tmp_path)


def check_stock_script(output, folder, stage, steps):
    assert f"plain-zero: stage {stage} on 2 ranks" in output
    result = torch.load(folder / "result.pt")
    assert_same(result["resumed"], result["straight"], 0)
    assert (result["ranks"], result["steps"]) == (2, steps)


def test_unchanged_script_with_a_deepspeed_yaml_and_json(tmp_path):
    (tmp_path / "my ds.json").write_text('{"zero_optimization": {"stage": "auto"}, "gradient_accumulation_steps": 2}')
    (tmp_path / "a.yaml").write_text(DEEPSPEED_YAML.format(stage=3) + "  deepspeed_config_file: my ds.json\n")
    output = launch(
        "accelerate-zero", "--config", "a.yaml", ROOT / "tests/scripts/stock_accelerate.py", ".", cwd=tmp_path
    )
    check_stock_script(output, tmp_path, stage=3, steps=4)


@pytest.mark.exhaustive
def test_unchanged_script_on_two_machines_with_flags_alone(tmp_path):
    flags = "--use_deepspeed", "--zero_stage", 2, "--num_processes", 2, "--num_machines", 2
    flags += "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
    command = "tests/scripts/stock_accelerate.py", tmp_path
    machines = [start("accelerate-zero", "launch", *flags, "--machine_rank", rank, *command) for rank in range(2)]
    check_stock_script("".join(map(finish, machines)), tmp_path, stage=2, steps=8)


def test_the_launcher_refuses_a_bad_file_before_it_starts_anything(tmp_path):
    (tmp_path / "a.yaml").write_text(DEEPSPEED_YAML.format(stage=5))
    output = finish(start("accelerate-zero", "launch", "--config", tmp_path / "a.yaml", "absent.py"), status=2)
    assert "stage must be a whole number from 0 to 3, not 5" in output and "Traceback" not in output


@pytest.mark.exhaustive
def test_trl_sft_and_dpo_equal_ddp_and_resume(tiny, tmp_path):
    pytest.importorskip("trl")
    reports = {}
    for stage in (0, 2, 3):
        (folder := tmp_path / str(stage)).mkdir()
        script = "tests/scripts/trl_lora.py", tiny, folder
        if stage:
            (folder / "a.yaml").write_text(DEEPSPEED_YAML.format(stage=stage))
            output = launch("accelerate-zero", "--config", folder / "a.yaml", *script, "--resume")
            assert f"stage {stage} on 2 ranks" in output
        else:  # With the oldest versions, the stock Trainer cannot resume on CPU ranks.
            finish(start("env", "ACCELERATE_USE_CPU=true", "torchrun", "--standalone", "--nproc-per-node", 2, *script))
        reports[stage] = json.loads((folder / "report.json").read_text())
    for stage in (2, 3):
        for name in ("sft", "dpo"):
            assert reports[stage][name] == reports[stage][f"{name} resumed"]
            for part, values in reports[stage][name].items():
                assert values == pytest.approx(reports[0][name][part], abs=1e-5)


@pytest.mark.parametrize(("package", "absent"), [("lightning_zero", "accelerate"), ("accelerate_zero", "lightning")])
def test_each_adapter_works_without_the_other_framework(package, absent):
    hidden = [absent, "triton"] + ["transformers"] * (package == "accelerate_zero")
    finish(start(sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({hidden})); import {package}"))
