"""The `plain-zero` command."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, MixtralConfig

import zero_core
from tests.support.checkpoint_cases import FIXTURE
from tests.support.harness import Run, Tower, adamw, assert_same, settings_for
from tests.support.llamas import llama, lm_loss
from tests.support.ranks import DEVICE
from zero_core._commands._cli import main


def exported(model, tmp_path, *flags, **options):
    optimizer = adamw([param for param in model.parameters() if param.requires_grad])
    engine = zero_core.shard(model.to(DEVICE), optimizer, **settings_for(3, param_dtype=torch.bfloat16))
    lm_loss(Run(), model).backward()
    optimizer.step()
    engine.save(tmp_path / "saved", **options)
    if dist.get_rank() == 0:
        assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out"), *flags]) == 0
    engine.barrier()
    return engine.full_state_dict()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("flags", [(), ("--file-mb", "0.005", "--dtype", "bfloat16")])
def test_from_pretrained_loads_it(flags, tmp_path):
    state = exported(llama(), tmp_path, *flags)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), {k: v.bfloat16() if flags else v for k, v in state.items()}, 0)
    assert (len(list((tmp_path / "out").glob("*.safetensors"))) > 2) == bool(flags)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"], "bias": "lora_only"}])
def test_peft_loads_it(options, tmp_path):
    base = llama(attention_bias=True)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(init_lora_weights=False, **options))
    state = exported(model, tmp_path, adapter_only=True)
    assert_same(PeftModel.from_pretrained(base, tmp_path / "out").state_dict(), state, 0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"]])
def test_resized_embeddings_go_with_the_adapter(targets, tmp_path):
    def resized():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", tie_word_embeddings=False)
        model.resize_token_embeddings(67, mean_resizing=False)
        return model

    llama().save_pretrained(tmp_path / "base")
    model = get_peft_model(resized(), LoraConfig(target_modules=targets, init_lora_weights=False))
    state = exported(model, tmp_path)
    assert_same(PeftModel.from_pretrained(resized(), tmp_path / "out").state_dict(), state, 0)
    zero_core.shard(model).save(tmp_path / "small", adapter_only=True)
    assert "PEFT would save these too" in zero_core.export(tmp_path / "small", tmp_path / "other")[0]


@pytest.mark.ranks(2)
def test_a_model_whose_adapter_has_been_merged_is_exported_whole(tmp_path):
    model = get_peft_model(llama(), LoraConfig(init_lora_weights=False)).to(DEVICE)
    engine = zero_core.shard(model, **settings_for(3))
    merged = model.merge_and_unload()
    engine.save(tmp_path / "saved")
    out = tmp_path / f"out{dist.get_rank()}"
    assert zero_core.export(tmp_path / "saved", out) == []
    assert_same(AutoModelForCausalLM.from_pretrained(out).state_dict(), merged.state_dict(), 0)


@pytest.mark.ranks(1)
def test_trained_weights_that_an_adapter_leaves_out_are_named(tmp_path):
    model = get_peft_model(llama(), LoraConfig())
    model.model.model.norm.requires_grad_(True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exported(model, tmp_path)
    assert "not in it: base_model.model.model.norm.weight. --model models/0/. exports all" in printed.getvalue()


def test_any_model_and_a_choice_among_several(tmp_path, capsys):
    first, second = zero_core.shard(Tower(1)), zero_core.shard(Tower(2))
    first.save(tmp_path / "saved", second)
    command = ["export", str(tmp_path / "saved"), str(tmp_path / "out")]
    assert main(command) == 1
    assert "--model. This checkpoint has: models/0, models/1" in capsys.readouterr().err
    assert main([*command, "--model", "models/1"]) == 0
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), second.full_state_dict(), 0)
    assert main([*command, "--model", "models/0"]) == 1
    assert main([*command[:2], str(tmp_path / "a.ckpt")]) == 1
    assert "exists already" in (errors := capsys.readouterr().err) and "Lightning's Trainer" in errors
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "saved"]


@pytest.mark.ranks(2)
def test_the_function_writes_a_mixture_of_experts_as_save_pretrained_does(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(
        MixtralConfig(vocab_size=61, num_hidden_layers=2, num_local_experts=3, **sizes)
    )
    plain, engine = copy.deepcopy(model).bfloat16(), zero_core.shard(model.to(DEVICE), **settings_for(3))
    engine.save(tmp_path / "saved")
    out = tmp_path / f"out{dist.get_rank()}"
    assert zero_core.export(str(tmp_path / "saved"), out, dtype=torch.bfloat16, file_mb=0.003) == []
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path / "stock")
        written = {name: value for file in out.glob("*.safetensors") for name, value in load_file(file).items()}
        assert "model.layers.1.block_sparse_moe.experts.2.w3.weight" in written
        assert_same(written, load_file(tmp_path / "stock" / "model.safetensors"), 0)
        loaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert not any(report.values())
        assert_same(loaded.state_dict(), plain.state_dict(), 0)


@pytest.mark.parametrize("wrong", [{"dtype": "int8"}, {"dtype": "half precision"}, {"file_mb": 0}, {"file_mb": "1"}])
def test_the_function_refuses_bad_arguments(wrong, tmp_path):
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}` must be"):
        zero_core.export(FIXTURE, tmp_path / "out", **wrong)
