"""What is special to stage 3. test_loops.py runs every general loop at this stage too."""

import copy
import gc
import inspect
import io
import pickle
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_model
from torch import nn

import zero_core
from tests.support.harness import WIDTH, Block, Run, Tower, adamw, assert_same, compare, live_bytes, settings_for
from tests.support.llamas import llama, lm_loss, tokens
from tests.support.probes import rounds
from tests.support.ranks import DEVICE


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_llama_trains_resizes_and_generates(reentrant):
    def program(run):
        model, optimizer = run.start(llama(), lambda params: torch.optim.SGD(params, 0.1))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        run.train(model, optimizer, 2, lambda _: lm_loss(run, model))
        model.resize_token_embeddings(70, mean_resizing=False)
        optimizer = run.add_optimizer(model, adamw(model.parameters()))
        run.train(model, optimizer, 2, lambda _: lm_loss(run, model))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        text = model.eval().generate(tokens(run), max_new_tokens=2 + 3 * run.rank, do_sample=False, pad_token_id=0)
        dist.all_reduce(lengths := torch.tensor(text.shape[1], device=DEVICE))  # the user's own collective
        run.note([text, lengths])

    compare(program, 3)


@pytest.mark.ranks(2, 3)
def test_experts_and_a_tower_that_some_ranks_skip():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.vision, self.router = Tower(2), nn.Linear(WIDTH, 6)
            self.experts = nn.ModuleList(Block() for _ in range(6))

        def forward(self, x, image):
            x = x + self.vision(x) if image else x
            weight, choice = self.router(x).softmax(1).max(1)
            return torch.cat([self.experts[e](x[choice == e]) * weight[choice == e, None] for e in choice.unique()])

    def program(run):
        model, optimizer = run.start(Mixture())
        run.train(model, optimizer, 6, lambda step: run.loss(model, image=(step + run.rank) % 3 == 0))

    compare(program, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("lora", [False, True])
def test_rank_0_saves_alone(stage, lora, tmp_path):
    from transformers import LlamaForCausalLM

    base = llama().to(DEVICE)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(init_lora_weights=False)) if lora else base
    expected = copy.deepcopy(model.state_dict())
    engine = zero_core.shard(model, **settings_for(stage))
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path)
        save_model(model, tmp_path / "all.safetensors")
    engine.barrier()
    loaded = PeftModel.from_pretrained(base, tmp_path) if lora else LlamaForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded.state_dict(), expected, 0)
    assert len(load_file(tmp_path / "all.safetensors")) == len(expected) - 1  # all but the tied one


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_pickle_and_deepcopy_are_plain(stage):
    model = llama().to(DEVICE)
    x = torch.ones(1, 3, dtype=torch.long, device=DEVICE)
    expected = model.generate(x, max_new_tokens=2, pad_token_id=0)
    signature = inspect.signature(model.generate)
    zero_core.shard(model, **settings_for(stage))
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert len(pickle.dumps(model.model.norm.weight)) < 1000
    keys, before = model.state_dict().keys(), rounds()
    for duplicate in copies:
        assert all(type(param) is nn.Parameter for param in duplicate.parameters())
        assert duplicate.generate(x, max_new_tokens=2, pad_token_id=0).equal(expected)
        assert duplicate.state_dict().keys() == keys
        assert inspect.signature(duplicate.generate) == inspect.signature(model.generate) == signature
    assert rounds() == before


@pytest.mark.ranks(2)
def test_a_deep_copy_keeps_nothing_of_the_engine_and_shards_like_any_model():
    model = llama().to(DEVICE)
    expected = model.lm_head.weight.detach().clone()
    engine = zero_core.shard(model, **settings_for(3, param_dtype=torch.bfloat16))
    duplicate, original = copy.deepcopy(model).float(), weakref.ref(model)
    engine.detach()
    del model, engine
    gc.collect()
    assert original() is None
    duplicate.lm_head.weight.data.copy_(expected)
    zero_core.shard(duplicate, **settings_for(3, param_dtype=torch.bfloat16))
    assert duplicate.float().lm_head.weight.equal(expected)  # It is cast from its master.


@pytest.mark.ranks(2)
def test_metadata_needs_no_other_rank():
    model = Tower().to(DEVICE)
    zero_core.shard(model, **settings_for(3))
    before, weight = rounds(), model.head.weight
    assert isinstance(weight, nn.Parameter) and weight.shape == weight.size() == (WIDTH, WIDTH) and len(weight) == WIDTH
    assert (weight.dtype, weight.device.type, weight.numel(), weight.grad) == (torch.float32, DEVICE, WIDTH**2, None)
    adamw(model.requires_grad_(True).parameters()).zero_grad()
    assert rounds() == before


@pytest.mark.ranks(2)
def test_gathered_reads_writes_and_trains():
    def program(run):
        model, optimizer = run.start()
        with run.engines[model].gathered() if run.engines else torch.enable_grad():
            before = rounds()
            run.note([model(run.batch()) for _ in range(1 + run.rank)])
            model.head.weight.data.mul_(2)
            assert rounds() == before
            run.train(model, optimizer, 2)
            held = run.loss(model)
        run.backward(held)
        run.step(optimizer)

    compare(program, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_steady_step_takes_the_same_few_rounds_at_any_depth(stage):
    counts = []
    for depth in (3, 12):
        run = Run(settings_for(stage))
        model, optimizer = run.start(Tower(depth))
        for _ in range(6):
            before = rounds()
            run.loss(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        counts.append(rounds() - before)
    assert counts[0] == counts[1] <= 7


@pytest.mark.ranks(2)
def test_units_prefetch_and_residency():
    def gathered_as_blocks_start(model, **settings):
        engine = zero_core.shard(model, stage=3, **settings)
        x, sizes = torch.ones(128, device=DEVICE), []
        model(x)
        resting = engine.memory().total
        hook = model.blocks[2].up.register_forward_pre_hook(lambda *_: sizes.append(engine.memory().total - resting))
        model(x)
        hook.remove()
        return sizes[0]

    model = Tower(6, 128).to(DEVICE)
    layer = model.blocks[0].up.weight.nbytes
    assert gathered_as_blocks_start(model) == pytest.approx(4 * layer, rel=0.05)  # this block and the next
    assert type(model.head.bias) is nn.Parameter and type(model.head.weight) is not nn.Parameter
    assert gathered_as_blocks_start(model, units=[nn.Linear]) == pytest.approx(2 * layer, rel=0.05)


@pytest.mark.ranks(2)
def test_an_error_in_forward_leaves_the_engine_usable():
    def program(run):
        model, optimizer = run.start()
        with pytest.raises(RuntimeError):
            model(run.batch(2, WIDTH + 1))
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        run.train(model, optimizer, 2)

    compare(program, 3)


@pytest.mark.ranks(2)
def test_in_place_change_of_a_saved_activation_is_still_an_error():
    model = Tower().to(DEVICE)
    zero_core.shard(model, **settings_for(3))
    x = torch.ones(2, WIDTH, device=DEVICE)
    out = model(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.ranks(2)
def test_autocast_over_fp32_weights():
    def loss(run, model):
        with torch.autocast(DEVICE, torch.bfloat16):
            return run.loss(model)

    def program(run):
        net = Tower()
        net.blocks[1].requires_grad_(False)
        model, optimizer = run.start(net)
        run.train(model, optimizer, 1, lambda _: loss(run, model))

    compare(program, 3)


BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("how", ["in place before", "wrapped before", "in place after", "wrapped after", "whole"])
@pytest.mark.sampled(slice(2, None, 4))
def test_compiled(stage, how):
    def compile_blocks(model):
        for index, block in enumerate(model.blocks):
            if "wrapped" in how:
                model.blocks[index] = torch.compile(block, backend=BACKEND, fullgraph=how == "wrapped before")
            else:
                block.compile(backend=BACKEND)

    def program(run):
        torch.compiler.reset()
        model = Tower()
        compile_blocks(model) if "before" in how else None
        model, optimizer = run.start(model)
        compile_blocks(model) if "after" in how else None
        forward = torch.compile(model, backend=BACKEND, fullgraph=stage < 3) if how == "whole" else model
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        run.train(model, optimizer, 3, lambda _: run.loss(forward))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs

    compare(program, stage)


@pytest.mark.ranks(1)
def test_the_hooks_of_a_model_that_is_compiled_whole_are_not_compiled_one_by_one():
    def program(run):
        torch.compiler.reset()
        model, optimizer = run.start(Tower(12))
        model.compile(backend="eager")
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            run.train(model, optimizer, 2)

    compare(program, 3)


@pytest.mark.ranks(2)
def test_what_cannot_compile_says_so():
    model = Tower().to(DEVICE)
    engine = zero_core.shard(model, **settings_for(3))
    torch.compiler.reset()
    with pytest.raises(Exception, match="fullgraph") as caught:
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(WIDTH, device=DEVICE))
    advice = "".join(traceback.format_exception(caught.value))
    assert "wrap each block in torch.compile before shard()" in advice and "engine.gathered()" not in advice

    of_weight = torch.compile(lambda weight: weight.t().sum(), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="fullgraph") as caught:
        of_weight(model.head.weight)
    assert "inside engine.gathered()" in "".join(traceback.format_exception(caught.value))
    with engine.gathered():
        assert of_weight(model.head.weight) == model.head.weight.t().sum()


# Starting from the meta device


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_meta_model_starts_as_the_plain_one(stage, dtype):
    with torch.device(DEVICE):
        expected = Tower().state_dict()
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = Tower()
    optimizer, params = adamw(model.parameters()), list(model.parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage, param_dtype=dtype))
    assert all(a is b for a, b in zip(params, model.parameters()))
    assert_same(engine.full_state_dict(), expected, 0)
    Run().loss(model).backward()
    optimizer.step()
    assert not engine.full_state_dict()["head.weight"].equal(expected["head.weight"].cpu())


@pytest.mark.ranks(2)
def test_meta_llama_with_lora_gets_its_buffers_ties_and_zeros():
    with torch.device("meta"):
        model = get_peft_model(llama(hidden_size=64), LoraConfig())
    state = zero_core.shard(model, **settings_for(3)).full_state_dict()
    assert_same(model.model.model.rotary_emb.inv_freq, llama(hidden_size=64).model.rotary_emb.inv_freq, 1e-6)
    assert model.model.lm_head.weight is model.model.model.embed_tokens.weight
    for name, value in state.items():
        if "lora_B" in name or "norm" in name:
            assert (value == ("norm" in name)).all(), name
        elif "lora" not in name:
            assert value.std() == pytest.approx(0.02, rel=0.15), name
    assert lm_loss(Run(), model).isfinite()


@pytest.mark.ranks(3)
def test_only_rank_0_needs_the_weights():
    expected = llama().to(DEVICE)
    with torch.device("meta"):
        model = llama() if dist.get_rank() else copy.deepcopy(expected)
    zero_core.shard(model, **settings_for(3))
    x = tokens(Run())
    assert_same(model(x).logits, expected(x).logits, 0)


@pytest.mark.ranks(2)
def test_meta_start_never_holds_the_whole_model():
    with torch.device("meta"):
        model = Tower(24, 128)
    base, peaks = live_bytes(), []

    def init(model):
        for block in model.blocks:
            for param in block.parameters():
                nn.init.normal_(param)
            peaks.append(live_bytes() - base)

    zero_core.shard(model, stage=3, init=init)
    # Half of it, and two gathered blocks, which this count sees twice: as a buffer and as parameters.
    assert max(peaks) < (1 / 2 + 4.5 / 24) * sum(param.nbytes for param in model.parameters())


@pytest.mark.ranks(2)
def test_meta_tensor_without_an_initialiser_is_named():
    with torch.device("meta"):
        model = Tower()
        model.gain = nn.Parameter(torch.ones(40))
    with pytest.raises(zero_core.ZeroError, match=r"gave values to gain\..*init=function"):
        zero_core.shard(model, **settings_for(3))
