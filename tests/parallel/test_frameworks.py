"""Tensor and context parallelism through Accelerate, the Trainer and Lightning, against one process."""

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

import accelerate_zero
import lightning_zero
from accelerate_zero import ZeroPlugin
from tests.support import tensor_parallel as tp
from tests.support.accelerate_runs import accelerator_for, reset
from tests.support.harness import adamw, assert_same, settings_for
from tests.support.lightning_runs import cluster, trainer_for
from tests.support.probes import forget_leftover_models
from tests.support.ranks import DEVICE
from zero_core import ZeroError

STAGES = pytest.mark.parametrize("stage", [2, 3])
TWO_BY_TWO = pytest.mark.ranks(4 if DEVICE == "cpu" else 2)
TOLERANCE, STEPS = 2e-5, 4


def batches():
    return dist.get_world_size() // 2


def loader():
    """Its items are the arguments of `tp.loss_of`. A rank must get those of its own data-parallel rank."""
    return DataLoader([torch.tensor([step, batch]) for step in range(STEPS) for batch in range(batches())])


def loss_of(model, item):
    return tp.loss_of(model, *item[0].tolist(), uneven=True)


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(1))
def test_accelerate_equals_one_process_and_resumes(stage, tmp_path):
    forget_leftover_models()

    def start(seed):
        parallelism = ParallelismConfig(dp_shard_size=batches(), tp_size=2)
        accelerator = accelerator_for(ZeroPlugin(**settings_for(stage)), parallelism_config=parallelism)
        model = tp.parallelize(tp.llama(seed), accelerator.torch_device_mesh["tp"])
        return accelerator, *accelerator.prepare(model, adamw(model.parameters()), loader())

    accelerator, model, optimizer, items = start(seed=0)
    norms = []
    for step, item in enumerate(list(items)):
        if step == 2:
            accelerator.save_state(tmp_path / "state")
            accelerator, model, optimizer, _ = start(seed=1)
            accelerator.load_state(tmp_path / "state")
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, item))
        norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
    expected = tp.in_one_process(range(STEPS), batches(), uneven=True)
    assert_same((tp.state_of(model, optimizer), norms), expected, TOLERANCE)
    assert_same(accelerator.get_state_dict(model), expected[0]["weights"], TOLERANCE)
    reset()


@pytest.mark.ranks(4)
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_context_parallel_ranks_share_a_batch_and_the_state(stage):
    """torch has ring attention only on a GPU, so here each rank takes its half of a loss that has none."""
    parallelism = ParallelismConfig(dp_shard_size=2, cp_size=2)
    accelerator = accelerator_for(ZeroPlugin(**settings_for(stage)), parallelism_config=parallelism)
    model, plain = tp.llama(), tp.llama()
    model, optimizer, items = accelerator.prepare(model, adamw(model.parameters()), loader())
    plain_optimizer = adamw(plain.parameters())

    def loss(model, x):
        return model.lm_head(model.model.layers[0].mlp(model.model.embed_tokens(x))).square().mean()

    for step, item in enumerate(items):
        x = tp.tokens(*item[0].tolist())
        with accelerator.maybe_context_parallel(buffers=[x], buffer_seq_dims=[1]):
            assert x.shape == (2, 4)
            accelerator.backward(loss(model, x))
        loss(plain, torch.cat([tp.tokens(step, 0), tp.tokens(step, 1)])).backward()
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    assert_same(tp.state_of(model, optimizer), tp.state_of(plain, plain_optimizer), TOLERANCE)
    state = sum(accelerator.engine(model).memory()["optimizer"].values())
    assert state < 0.4 * sum(value.nbytes for each in plain_optimizer.state.values() for value in each.values())
    reset()


@pytest.mark.ranks(2)
def test_sizes_that_do_not_fit_are_refused():
    for parallelism, error in (
        (ParallelismConfig(tp_size=3), "multiply to 3, but there are 2"),
        (ParallelismConfig(sp_size=2), "sequence parallelism"),
    ):
        with pytest.raises(ValueError, match=error):
            accelerator_for(ZeroPlugin(), parallelism_config=parallelism)
    reset()


# transformers 5.17 cannot load with both tp_size and fsdp_size.
@pytest.mark.ranks(*[2, 4] if hasattr(transformers.DistributedConfig, "dp_size") else [2])
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_the_trainer_with_a_tp_plan_equals_one_process_and_resumes_without_it(stage, tmp_path):
    forget_leftover_models()
    if dist.get_rank() == 0:
        tp.llama(vocab_size=38).save_pretrained(tmp_path / "base")
    dist.barrier()
    rows = [row for step in range(STEPS) for batch in range(2) for row in tp.tokens(step, batch).cpu()]

    def train(model, per_device, resume=None):
        reset()
        arguments = transformers.TrainingArguments(
            tmp_path / f"out{per_device}", per_device_train_batch_size=per_device, num_train_epochs=1, save_steps=2,
            learning_rate=0.02, adam_epsilon=0.01, lr_scheduler_type="constant", max_grad_norm=0.5, report_to=[],
            use_cpu=DEVICE == "cpu", disable_tqdm=True, train_sampling_strategy="sequential", logging_strategy="no",
        )  # fmt: skip
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = accelerate_zero.Trainer(model, arguments, train_dataset=data, zero=ZeroPlugin(**settings_for(stage)))
        trainer.train(resume)
        trainer.save_model(tmp_path / "final")
        dist.barrier()
        states = trainer.optimizer.state_dict()["state"]
        index = {p: i for i, p in enumerate(p for group in trainer.optimizer.param_groups for p in group["params"])}
        moments = [tp.whole(states[index[param]]["exp_avg"]) for param in model.parameters()]
        return load(tmp_path / "final").state_dict(), moments

    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = load(tmp_path / "base")
    optimizer = torch.optim.AdamW(plain.parameters(), 0.02, eps=0.01, weight_decay=0)
    for x in torch.stack(rows).chunk(STEPS):
        plain(x, labels=x).loss.backward()
        clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    expected = plain.state_dict(), [optimizer.state[param]["exp_avg"] for param in plain.parameters()]

    def split():
        config = transformers.DistributedConfig(tp_size=2, fsdp_size=batches())
        return load(tmp_path / "base", distributed_config=config)

    if batches() > 1:
        with pytest.raises(ZeroError, match="left for plain-zero to average"):
            split().train()(rows[0][None].to(DEVICE))
    per_device, halfway = 4 // batches(), str(tmp_path / f"out{4 // batches()}" / "checkpoint-2")
    assert_same(train(split(), per_device), expected, TOLERANCE)
    assert_same(train(load(tmp_path / "base"), per_device // 2, halfway), expected, TOLERANCE)
    assert_same(train(split(), per_device, halfway), expected, TOLERANCE)
    reset()


class Module(lightning.LightningModule):
    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = tp.parallelize(tp.llama(), self.device_mesh["tensor_parallel"])

    def training_step(self, item):
        return loss_of(self.net, item)

    def configure_optimizers(self):
        return adamw(self.parameters())


@TWO_BY_TWO
@STAGES
@pytest.mark.sampled(slice(-1, None))
def test_lightning_equals_one_process_and_resumes(stage, tmp_path):
    forget_leftover_models()

    def fit(epochs, resume=None):
        strategy, module = lightning_zero.ZeroStrategy(tensor_parallel_size=2, **settings_for(stage)), Module()
        saving = ModelCheckpoint(tmp_path, "last", enable_version_counter=False)
        trainer = trainer_for(strategy, max_epochs=epochs, gradient_clip_val=0.5, callbacks=[saving])
        items = loader()
        sampler = torch.utils.data.DistributedSampler(items.dataset, batches(), dist.get_rank() // 2, shuffle=False)
        trainer.fit(module, DataLoader(items.dataset, sampler=sampler), ckpt_path=resume)
        assert strategy.distributed_sampler_kwargs == {"num_replicas": batches(), "rank": dist.get_rank() // 2}
        return tp.state_of(module.net.to(DEVICE), trainer.optimizers[0])

    assert_same(fit(1), tp.in_one_process(range(STEPS), batches(), uneven=True)[0], TOLERANCE)
    twice = tp.in_one_process([*range(STEPS)] * 2, batches(), uneven=True)[0]
    assert_same(fit(2, tmp_path / "last.ckpt"), twice, TOLERANCE)


@TWO_BY_TWO
@STAGES
@pytest.mark.exhaustive
def test_fabric_equals_one_process(stage):
    forget_leftover_models()
    strategy = lightning_zero.ZeroFabricStrategy(tensor_parallel_size=2, **settings_for(stage))
    fabric = lightning.Fabric(strategy=strategy, **cluster("lightning.fabric"))
    fabric.launch()
    with fabric.init_module():
        model = tp.parallelize(tp.llama(), strategy.device_mesh["tensor_parallel"])
    optimizer = adamw(model.parameters())
    wrapped, wrapped_optimizer = fabric.setup(model, optimizer)
    for item in fabric.setup_dataloaders(loader()):
        wrapped_optimizer.zero_grad()
        loss_of(model, item).backward()
        fabric.clip_gradients(wrapped, wrapped_optimizer, max_norm=0.5)
        wrapped_optimizer.step()
    assert_same(tp.state_of(model, optimizer), tp.in_one_process(range(STEPS), batches(), uneven=True)[0], TOLERANCE)


@pytest.mark.ranks(2)
@STAGES
@pytest.mark.skipif(DEVICE != "cuda", reason="torch has ring attention only on a GPU")
def test_ring_attention_equals_one_process(stage):
    forget_leftover_models()
    accelerator = accelerator_for(ZeroPlugin(**settings_for(stage)), parallelism_config=ParallelismConfig(cp_size=2))
    model, plain = tp.llama(hidden_size=64, num_key_value_heads=4), tp.llama(hidden_size=64, num_key_value_heads=4)
    (model, optimizer), plain_optimizer = (
        accelerator.prepare(model, adamw(model.parameters())),
        adamw(plain.parameters()),
    )

    def loss(model, x, y, positions):
        logits = model(x, position_ids=positions, attention_mask=torch.ones_like(x)).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())

    for step in range(STEPS):
        x = torch.cat([tp.tokens(step, part) for part in range(16)], dim=1)
        buffers = [x, x.roll(-1, 1), torch.arange(128, device=DEVICE).repeat(2, 1)]
        loss(plain, *buffers).backward()
        with accelerator.maybe_context_parallel(buffers=buffers, buffer_seq_dims=[1, 1, 1]):
            accelerator.backward(loss(model, *buffers))
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    assert_same(tp.state_of(model, optimizer), tp.state_of(plain, plain_optimizer), 1e-4)
    reset()
