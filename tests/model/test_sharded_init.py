"""`sharded_init`: the values of a model that is built whole, in a rank's share of the memory."""

import contextlib
import copy
import errno
import gc
import os
import pickle
import shutil
import warnings
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn

import zero_core
from tests.support.checkpoint_cases import on_rank_0
from tests.support.harness import Run, Tower, adamw, assert_same, compare, live_bytes, settings_for
from tests.support.llamas import llama, lm_loss
from tests.support.loading import everything_counts, peak_of_whole, pretrained, share_released
from tests.support.ranks import DEVICE
from zero_core._params import init_shards


def building(run, **settings):
    return contextlib.nullcontext() if run.settings is None else zero_core.sharded_init(**settings)


class Assorted(nn.Module):
    """Ways to make and initialise parameters."""

    def __init__(self):
        super().__init__()
        self.tower = Tower(2)
        self.copies = nn.ModuleList(copy.deepcopy(self.tower.blocks[0]) for _ in range(3))
        self.late = nn.ParameterList(nn.Parameter(torch.empty(13, 13).fill_(dist.get_rank())) for _ in range(3))
        self.drawn = nn.Parameter(torch.from_numpy(numpy.random.rand(13, 13)).float())
        self.written_through_alias = nn.Parameter(alias := torch.zeros(13, 13))
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.tied = nn.Linear(13, 13)
        self.tied.weight = self.tower.head.weight
        alias += 0.1
        for param in self.late:
            nn.init.orthogonal_(param)
        self.tower.blocks[0].up.weight.data.mul_(2)

    def forward(self, x):
        x = self.tied(self.copies[1](self.tower(x))) @ self.late[2] @ self.drawn @ self.written_through_alias
        return x + self.conv.weight.mean()


@pytest.mark.ranks(2, 3)
def test_ranks_may_first_use_its_parameters_in_different_orders():
    def program(run):
        with building(run):
            experts = nn.ModuleList(nn.Linear(13, 13) for _ in range(3))
        x = run.batch().cpu()
        for by_rank in ([1, None, 2], [0, 1, 1], [2, 0, 0], [1, 2, 1]):
            if by_rank[run.rank] is not None:
                run.note(experts[by_rank[run.rank]](x))
            dist.all_reduce(torch.ones(1, device=DEVICE))

    with everything_counts():
        compare(program, 3)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.sampled(slice(5, None))
def test_a_constructor_gives_rank_0s_model(stage):
    def program(run):
        seed = 0 if run.settings is None else run.rank
        torch.manual_seed(seed)
        numpy.random.seed(seed)
        with building(run):
            model = Assorted()
        if run.settings is not None:
            assert share_released(model) == 1 and all(type(m._parameters) is dict for m in model.modules())
            assert not model.conv.weight.is_contiguous()
        run.train(*run.start(model))

    with everything_counts():
        compare(program, stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 3, "param_dtype": torch.bfloat16},
        {"stage": 3, "offload_optimizer": True, "offload_params": True},
        {"stage": 3, "device_mesh": (2, 1)},
        {"stage": 2},
    ],
)
@pytest.mark.parametrize("file", ["safetensors", "bin"])
@pytest.mark.sampled(slice(0, None, 5))
def test_what_scripts_do_after_from_pretrained(file, settings, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = pretrained(llama(6), tmp_path, file)

    def result(context):
        torch.manual_seed(0)
        with context, peak_of_whole() as peak:
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
            model.resize_token_embeddings(70, mean_resizing=False)
        with peak_of_whole() as later_peak:
            model = get_peft_model(model.float(), LoraConfig(init_lora_weights=False, modules_to_save=["norm"]))
            model.base_model.model.model.layers[1].mlp.requires_grad_(True)
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        released, run = share_released(model.base_model.model.model.layers[2].mlp), Run(settings_for(**settings))
        run.shard(model.to(DEVICE), optimizer := adamw(p for p in model.parameters() if p.requires_grad))
        run.train(model, optimizer, 2, lambda _: lm_loss(run, model))
        return run.records, released, max(*peak, *later_peak)

    with everything_counts():
        records, released, most_whole = result(zero_core.sharded_init())
    gc.collect()
    assert released == 1 and most_whole <= 4
    assert_same(records, result(contextlib.nullcontext())[0], 0)


@pytest.mark.ranks(2)
def test_four_bit_weights(tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    folder = pretrained(llama(hidden_size=64, intermediate_size=128), tmp_path)

    def program(run):
        with building(run):
            options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": DEVICE}}
            model = AutoModelForCausalLM.from_pretrained(folder, **options)
        assert run.settings is None or share_released(model.model.layers[0].mlp) == 1
        model = get_peft_model(model, LoraConfig(init_lora_weights=False))
        run.shard(model, optimizer := adamw(p for p in model.parameters() if p.requires_grad))
        run.train(model, optimizer, 2, lambda _: lm_loss(run, model))

    with everything_counts():
        compare(program, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("safetensors", [True, False])
@pytest.mark.sampled(slice(0, 1))
def test_diffusers(safetensors, tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = UNet2DModel(8, norm_num_groups=2, **blocks)
    on_rank_0(lambda: unet.save_pretrained(tmp_path, safe_serialization=safetensors))
    with everything_counts(), zero_core.sharded_init(), peak_of_whole() as peak:
        model = UNet2DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16, use_safetensors=safetensors)
    assert share_released(model) == 1 and max(peak) <= 4
    engine = zero_core.shard(model, stage=3)
    assert_same(engine.full_state_dict(), nn.Module.bfloat16(unet).state_dict(), 0)


@pytest.mark.ranks(3)
def test_one_rank_alone_may_use_the_model_before_shard():
    expected = Tower()
    torch.manual_seed(0)
    with everything_counts():
        with zero_core.sharded_init():
            model, deleted = Tower(), copy.deepcopy(expected)
        if dist.get_rank() == 1:
            x = torch.ones(2, 13)
            assert_same(pickle.loads(pickle.dumps(model)).state_dict(), expected.state_dict(), 0)
            assert_same(model(x, route=[0]), expected(x, route=[0]), 0)
            assert_same(torch.tensor(model.blocks[1].up.weight), expected.blocks[1].up.weight.data, 0)
            assert model.blocks[2].up.weight.data_ptr() != model.blocks[2].down.weight.data_ptr()
            model.blocks[1].down.weight.data.zero_()
        if dist.get_rank() == 0:
            for net in (model, expected):
                net.blocks[2].norm.weight.data.add_(1)
        else:
            expected.blocks[2].norm.weight.data.add_(1)
        del deleted
        assert_same(zero_core.shard(model, **settings_for(3)).full_state_dict(), expected.state_dict(), 0)
    assert not any(keeper._shards for keeper in init_shards.KEEPERS.values())


@pytest.mark.ranks(2)
def test_a_model_that_is_never_sharded_trains_as_a_plain_one_and_outlives_its_peers_copies():
    def result(context):
        torch.manual_seed(0)
        with context:
            model, other = Tower(), Tower(1)
        run = Run()
        run.shard(model.to(DEVICE), optimizer := adamw(model.parameters()))
        for step in range(2):
            run.loss(model, route=[0, run.rank + step]).backward()
            run.step(optimizer)
        if run.rank == 0:
            run.note(other.state_dict())
        del other
        dist.barrier()
        return run.records

    with everything_counts():
        assert_same(result(zero_core.sharded_init()), result(contextlib.nullcontext()), 0)


@pytest.mark.ranks(2, fresh=True)
def test_the_model_can_be_used_after_the_process_group_is_destroyed():
    expected = Tower()
    torch.manual_seed(0)
    with everything_counts(), zero_core.sharded_init():
        model = Tower()
    dist.destroy_process_group()
    assert_same(model.state_dict(), expected.state_dict(), 0)


@pytest.mark.ranks(1, 3)
def test_a_rank_holds_its_share_or_with_a_path_nothing(tmp_path):
    size, world = 4 * 12 * 2 * 256 * 260, dist.get_world_size()
    before = live_bytes()
    with zero_core.sharded_init(), torch.device(DEVICE):
        model = Tower(12, 256)
    assert live_bytes() - before < 1.05 * size / world + 2**19
    zero_core.shard(model.requires_grad_(False), stage=3)
    assert live_bytes() - before < 1.05 * size / world + 2**19

    settings = {"stage": 3, "offload_params": True, "offload_path": tmp_path / str(dist.get_rank())}
    torch.manual_seed(0)
    with zero_core.sharded_init(**settings):
        on_disk = Tower(12, 256)
    assert sum(file.stat().st_size for file in settings["offload_path"].glob("*/*.tensor")) > size / world
    state = zero_core.shard(on_disk.requires_grad_(False), **settings).full_state_dict()
    torch.manual_seed(0)
    assert_same(state, Tower(12, 256).state_dict(), 0)


@pytest.mark.ranks(2)
def test_only_what_an_optimizer_trains_has_a_master(tmp_path):
    def start(context):
        torch.manual_seed(0)
        with context:
            model = Tower().bfloat16()
        run = Run(settings_for(3, device=DEVICE, param_dtype=torch.bfloat16))
        run.shard(model, first := adamw(model.blocks[0].parameters()))
        return run, model, run.engines[model], first

    def masters(engine):
        return sum(engine.memory()["masters"].values())

    def go_on(run, model, engine, first):
        run.backward(run.loss(model))
        second = run.add_optimizer(model, adamw(model.blocks[1].parameters()))
        second.add_param_group({"params": [*model.blocks[2].parameters(), *model.head.parameters()]})
        for optimizer in (first, second):
            run.train(model, optimizer, 2)
        return run.records

    with everything_counts():
        frugal, whole = start(zero_core.sharded_init()), start(contextlib.nullcontext())
        assert masters(frugal[2]) < 0.35 * masters(whole[2])
        assert_same(go_on(*frugal), go_on(*whole), 0)

        whole[2].save(tmp_path / "saved")
        engine = start(zero_core.sharded_init())[2]
        engine.load(tmp_path / "saved")  # The second optimizer has yet to come.
        assert_same(engine.full_state_dict(), whole[2].full_state_dict(), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_save_pretrained_holds_no_weight_in_memory(sharded, lora, tmp_path):
    import peft.peft_model
    from transformers import modeling_utils

    def build():
        torch.manual_seed(0)
        return get_peft_model(llama(), LoraConfig(init_lora_weights=False)) if lora else llama()

    module, name = (peft.peft_model, "adapter_model") if lora else (modeling_utils, "model")
    write, in_own_memory = module.safe_save_file, []

    def noting(tensors, *args, **kwargs):
        in_own_memory.extend(key for key, value in tensors.items() if value.untyped_storage().resizable())
        assert share_released(model) > 0.7
        write(tensors, *args, **kwargs)

    on_rank_0(lambda: build().save_pretrained(tmp_path / "whole"))
    with everything_counts(), mock.patch.object(module, "safe_save_file", noting):
        with zero_core.sharded_init():
            model = build()
        if sharded:
            zero_core.shard(model, **settings_for(3))
        on_rank_0(lambda: model.save_pretrained(tmp_path / "out"))
    assert not in_own_memory
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == sorted(
        p.name for p in (tmp_path / "whole").iterdir()
    )
    assert_same(*(load_file(tmp_path / folder / f"{name}.safetensors") for folder in ("out", "whole")), 0)


@pytest.mark.ranks(2)
def test_loading_an_adapter_and_copying_keep_the_model_in_shards(tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    folder = pretrained(llama(6), tmp_path)
    expected = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(init_lora_weights=False))
    on_rank_0(lambda: expected.save_pretrained(tmp_path / "adapter"))
    with everything_counts():
        with zero_core.sharded_init():
            base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        with peak_of_whole() as peak:
            model = PeftModel.from_pretrained(base, tmp_path / "adapter")
            copied = copy.deepcopy(model)
    assert max(peak) <= 4 and all(
        share_released(each.base_model.model.model.layers[2].mlp) == 1 for each in (model, copied)
    )
    assert_same(copied.float().state_dict(), expected.state_dict(), 0)


@pytest.mark.ranks(2)
def test_a_state_dict_gathers_nothing_and_is_still_made_of_aliases():
    expected = Tower()
    torch.manual_seed(0)
    with everything_counts():
        with zero_core.sharded_init():
            model = Tower()
        state = model.state_dict()
        assert state["head.weight"].shape == (13, 13) and share_released(model) == 1
        for net, aliases in ((model, state), (expected, plain_state := expected.state_dict())):
            aliases["head.weight"].mul_(2)
            net.blocks[0].up.weight.data.add_(1)
            net.blocks[1].double()
        assert_same(model.state_dict(), expected.state_dict(), 0)
        del model, net
        assert_same(pickle.loads(pickle.dumps(state)), plain_state, 0)


@pytest.mark.ranks(2)
def test_a_full_disk_stops_the_load_on_all_ranks_and_files_that_it_made_count_as_room(tmp_path):
    settings = {"stage": 3, "offload_params": True, "offload_path": tmp_path}
    full = mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    refused = pytest.raises(zero_core.ZeroError, match=r"does not fit under offload_path \(rank 1\).*No space")
    with refused, full if dist.get_rank() else contextlib.nullcontext(), zero_core.sharded_init(**settings):
        Tower(2, 256)
    with zero_core.sharded_init(**settings):
        model = Tower(8, 256).requires_grad_(False)
    with mock.patch.object(shutil, "disk_usage", return_value=shutil.disk_usage(tmp_path)._replace(free=2**18)):
        zero_core.shard(model, **settings)


@pytest.mark.ranks(2)
def test_a_save_leaves_the_disk_room_for_the_model_itself(tmp_path):
    model, usage = llama(), shutil.disk_usage(tmp_path)
    state, size = copy.deepcopy(model.state_dict()), sum(param.nbytes for param in model.parameters())
    zero_core.shard(model, **settings_for(3))
    tight = mock.patch.object(shutil, "disk_usage", return_value=usage._replace(free=size))
    quiet = warnings.catch_warnings(action="ignore")
    with everything_counts(), tight, quiet, mock.patch.object(torch, "from_file") as mapped:
        on_rank_0(lambda: model.save_pretrained(tmp_path))
    assert not mapped.called
    assert all(value.equal(state[name]) for name, value in load_file(tmp_path / "model.safetensors").items())
