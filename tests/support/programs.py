"""Generated training programs: plain descriptions and their interpreter. strategies.py draws them.

A failure prints its `Program(...)`. To repeat it: `ranks.run(program.world, check, program=program, folder=...)`.
"""

import contextlib
import copy
import functools
import time
import warnings
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import zero_core
from tests.support.harness import Run, assert_same
from tests.support.probes import buckets_of
from tests.support.program_models import OPTIMIZERS, Net
from tests.support.ranks import DEVICE
from tests.support.slow_link import slow_link
from zero_core import adapter
from zero_core._base import modes, torch_tensors
from zero_core._comm import replay

# Actions. Each runs on every rank. Numbers that name a tensor, a layer or a rank wrap around, so any is valid.


@dataclass(frozen=True)
class Pass:
    route: tuple
    recompute: tuple | None = None  # layers to a segment, and whether it is reentrant
    no_sync: bool = False
    pause: float = 0  # seconds, between forward and backward


@dataclass(frozen=True)
class Backward:
    by_rank: tuple  # of tuples of Pass
    barrier: bool = False

    def __call__(self, job):
        run, model, passes = job.run, job.model, self.by_rank[job.run.rank % len(self.by_rank)]
        for each in passes:
            with run.no_sync(model) if each.no_sync else contextlib.nullcontext():
                loss = run.loss(model, route=each.route, recompute=each.recompute)
                time.sleep(each.pause)
                loss.backward()
        run.average()
        job.ambiguous |= job.clipped_apart
        job.apart |= job.unequal([each.no_sync for each in passes if model.trains(each.route)])
        if self.barrier:
            job.meet()


@dataclass(frozen=True)
class Evaluate:
    routes: tuple  # of tuples of routes, by rank
    inference: bool = False

    def __call__(self, job):
        with torch.inference_mode() if self.inference else torch.no_grad():
            for route in self.routes[job.run.rank % len(self.routes)]:
                job.run.note(job.model(job.run.batch(), route))


@dataclass(frozen=True)
class Clip:
    kind: str  # "value", or the norm's order
    limit: float
    foreach: bool | None = None

    def __call__(self, job):
        job.ambiguous |= job.clipped_apart
        job.clipped_apart |= job.apart
        params = [param for param in job.params if param.numel() or self.kind != "inf"]  # torch refuses those
        if self.kind != "value":
            clip_grad_norm_(params, self.limit, float(self.kind), foreach=self.foreach)
        elif any(param.grad is not None for param in params):  # and this
            clip_grad_value_(params, self.limit / 10, foreach=self.foreach)


@dataclass(frozen=True)
class Zero:
    by: str  # "optimizer", "model" or "hand", which does every other tensor
    to_none: bool = True

    def __call__(self, job):
        job.ambiguous |= job.apart
        for owner in {"optimizer": job.optimizers, "model": [job.model], "hand": []}[self.by]:
            owner.zero_grad(self.to_none)
        for param in job.params[::2] if self.by == "hand" else ():
            if self.to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad.zero_()


@dataclass(frozen=True)
class Toggle:
    tensors: tuple
    rank: int | None = None  # None for all

    def __call__(self, job):
        if self.rank is None or self.rank % job.run.world == job.run.rank:
            for param in job.chosen(self.tensors):
                param.requires_grad_(not param.requires_grad)


@dataclass(frozen=True)
class Edit:
    how: str
    tensors: tuple

    def __call__(self, job):
        for param in job.chosen(self.tensors):
            EDITS[self.how](job.model, param)


def _name(model, param):
    return next(name for name, other in model.named_parameters() if other is param)


def _load_one(model, param):
    name = _name(model, param)
    values = torch.linspace(-0.3, 0.3, param.numel(), dtype=param.dtype).view(param.shape)
    model.load_state_dict({name: values}, strict=False)


def _scale_gathered(model, param):
    with engine.gathered() if (engine := adapter.engine_of(model)) else contextlib.nullcontext():
        param.data.mul_(0.8)


def _scale_in_state_dict(model, param):
    state = model.state_dict()
    state[_name(model, param)].mul_(0.6)


EDITS = {
    "data": lambda model, param: param.data.mul_(0.7),
    "no_grad": torch.no_grad()(lambda model, param: param.add_(0.05)),
    "clamp": lambda model, param: param.detach().clamp_(-0.2, 0.2),
    "row": lambda model, param: (param.data[-1:] if param.ndim else param.data).fill_(0.1),
    "assign": lambda model, param: setattr(param, "data", param.data * 0.9),
    "load_state_dict": _load_one,
    "gathered": _scale_gathered,
    "state_dict": _scale_in_state_dict,
}


@dataclass(frozen=True)
class Read:
    what: str  # "weights", "state_dict" or "optimizer"
    rank: int

    def __call__(self, job):
        if self.rank % job.run.world == job.run.rank:
            read = {"weights": job.weights, "state_dict": job.model.state_dict, "optimizer": job.states}
            job.run.note(read[self.what]())


@dataclass(frozen=True)
class Swap:
    """Other weights are put in and used, and the old ones put back, as for validation with averaged weights."""

    how: str
    tensors: tuple
    rank: int | None  # None for all
    use: str = "weights"  # or "state_dict", "forward", "save"
    back: str = "copy"  # or "assign", "load_state_dict"

    def __call__(self, job):
        acts = self.rank is None or self.rank % job.run.world == job.run.rank
        old = {param: param.detach().clone() for param in job.chosen(self.tensors) if acts}
        for param in old:
            EDITS[self.how](job.model, param)
        if self.use == "save":
            SaveAlone(self.rank or 0)(job)
        elif acts and self.use == "forward":
            Evaluate((((0, 1, 2, 3),),))(job)
        elif acts:
            Read(self.use, job.run.rank)(job)
        for param, values in old.items():
            if self.back == "load_state_dict":
                job.model.load_state_dict({_name(job.model, param): values}, strict=False)
            elif self.back == "assign":
                param.data = values
            else:
                param.data.copy_(values)


@dataclass(frozen=True)
class Collective:
    """One of the program's own."""

    kind: str  # "barrier", "all_reduce", "objects", or "mixed", in which rank 0 does not block

    def __call__(self, job):
        total = torch.full((3,), 1.0 + job.run.rank, device=DEVICE)
        if self.kind == "barrier":
            dist.barrier()
        elif self.kind == "objects":
            dist.all_gather_object(total := [None] * job.run.world, job.run.rank)
        elif work := dist.all_reduce(total, async_op=self.kind == "mixed" and job.run.rank == 0):
            work.wait()
        job.run.note(total)


@dataclass(frozen=True)
class Pause:
    rank: int
    seconds: float

    def __call__(self, job):
        if job.sharded and self.rank % job.run.world == job.run.rank:
            time.sleep(self.seconds)


@dataclass(frozen=True)
class Save:
    asynchronous: bool = False

    def __call__(self, job):
        job.last_folder = job.folder
        if job.sharded:
            job.saved = job.engine.save(job.folder, asynchronous=self.asynchronous)
        else:
            job.saved = copy.deepcopy([owner.state_dict() for owner in (job.model, *job.optimizers)])


@dataclass(frozen=True)
class SaveAlone:
    rank: int
    asynchronous: bool = False

    def __call__(self, job):
        rank = self.rank % job.run.world
        job.lone_saves += 1  # nothing orders two ranks' saves, so each has a folder of its own
        job.last_folder = job.folder.with_name(f"alone{job.lone_saves}")
        if not job.sharded:
            states = copy.deepcopy([owner.state_dict() for owner in (job.model, *job.optimizers)])
            dist.broadcast_object_list(states, rank)
            job.saved = states
        elif rank == job.run.rank:
            job.saved = job.engine.save(job.last_folder, asynchronous=self.asynchronous)


@dataclass(frozen=True)
class Load:
    """The last save; without one it saves first."""

    optimizers: bool = True
    restart: dict | None = None  # settings for a new model, with other values, that takes the old one's place

    def __call__(self, job):
        if job.last_folder is None:
            Save()(job)
        if self.restart is not None:
            job.run.barrier()  # other ranks may still need the old model
            job.start(self.restart)
        job.load(job.engine, job.model, job.optimizers if self.optimizers else [])


@dataclass(frozen=True)
class LoadElsewhere:
    """Saves, and loads that at another world size: on teams of `size` ranks, and on the ranks left over."""

    size: int
    settings: dict

    def __call__(self, job):
        Save()(job)
        job.run.barrier()  # `new_group` and a team's calls are not collectives of all ranks, so they serve nobody
        model, optimizers = job.build()
        engine = None
        if job.sharded:
            engine = zero_core.shard(model, *optimizers, **self.settings, process_group=_team(self.size))
        job.load(engine, model, optimizers)
        job.run.note([engine.full_state_dict() if engine else model.state_dict()])
        job.run.note([optimizer.state_dict()["state"] for optimizer in optimizers])
        if engine:
            engine.detach()


@functools.cache
def _team(size):
    everyone = list(range(dist.get_world_size()))
    return dist.new_subgroups_by_enumeration([everyone[start : start + size] for start in everyone[::size]])[0]


@dataclass(frozen=True)
class ShardAgain:
    settings: dict
    detach: str | None = None  # "whole", "lazy" (leaves the optimizer's state sharded), or "step" (a plain one)

    def __call__(self, job):
        if job.sharded and self.detach:
            job.engine.detach(optimizer_state=self.detach != "lazy")
        if self.detach == "step":
            job.step()
        job.shard(self.settings)


@dataclass(frozen=True)
class Step:
    before: tuple  # actions
    after: tuple = ()
    times: int = 1  # the order of collectives is replayed from the third on
    after_steady: bool = False  # after so many plain steps that ranks go ahead without a round


@dataclass(frozen=True)
class Program:
    world: int
    settings: dict
    layers: tuple  # of tuples of Weight
    optimizers: tuple  # of names; the tensors are dealt out to them
    steps: tuple
    listed: bool = True  # the layers are in a ModuleList, so each is a unit
    two_groups: bool = False


# The interpreter


class Job:
    """One program on one `Run`."""

    def __init__(self, program, run, folder):
        self.program, self.run, self.folder = program, run, folder
        self.sharded, self.saved = run.settings is not None, None
        # After unequal numbers of backwards the ranks are apart until they next meet. If they zero then, or clip and
        # go on to another backward or clip, nothing tells what came first, and the step may refuse.
        self.apart = self.clipped_apart = self.ambiguous = False
        self.verdicts = []
        self.last_folder, self.lone_saves = None, 0

    def unequal(self, mine):
        """The plain run asks the other ranks. The sharded one must not communicate, so it is given those answers."""
        if self.sharded:
            return self.verdicts.pop(0)
        dist.all_gather_object(by_rank := [None] * self.run.world, mine)
        self.verdicts.append(any(theirs != mine for theirs in by_rank))
        return self.verdicts[-1]

    def meet(self):
        self.run.barrier()
        self.apart = False

    @property
    def engine(self):
        return self.run.engines.get(self.model)

    def chosen(self, numbers):
        return list(dict.fromkeys(self.params[number % len(self.params)] for number in numbers))

    def build(self):
        model, kinds, optimizers = Net(self.program), self.program.optimizers, []
        for index, kind in enumerate(kinds):
            if params := list(model.parameters())[index :: len(kinds)]:
                groups = [{"params": params[1:]}, {"params": params[:1], "lr": 0.01}]
                optimizers.append(OPTIMIZERS[kind](groups if self.program.two_groups and params[1:] else params))
        return model, optimizers

    def start(self, settings):
        self.model, self.optimizers = self.build()
        self.params = list(self.model.parameters())
        self.run.engines, self.run.models, self.run.optimizers = {}, [], []
        self.shard(settings)

    def shard(self, settings):
        self.run.settings = settings if self.sharded else None
        self.run.shard(self.model, *self.optimizers)
        self.apart = False

    def weights(self):
        return self.engine.full_state_dict() if self.sharded else self.model.state_dict()

    def states(self):
        return [optimizer.state_dict()["state"] for optimizer in self.optimizers]

    def load(self, engine, model, optimizers):
        if self.sharded:
            engine.load(self.last_folder, optimizers=bool(optimizers))
        else:
            for owner, state in zip((model, *optimizers), copy.deepcopy(self.saved)):
                owner.load_state_dict(state)
            for state in (state for optimizer in optimizers for state in optimizer.state.values()):
                if "mu_product" in state:  # torch makes it in fp32, but loads it in its parameter's dtype
                    state["mu_product"] = state["mu_product"].float()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        self.run.record()
        self.apart = self.clipped_apart = False

    def interpret(self):
        self.start(self.program.settings)
        for step in self.program.steps:
            steady = (Zero("model"), *(Backward(((Pass((0, 1, 2, 3)),),)), Job.step, Zero("model")) * 3)
            for action in steady * step.after_steady + (*step.before, Job.step, *step.after) * step.times:
                if self.sharded:
                    _poison_padding(self.engine)
                action(self)
        self.run.barrier()
        self.run.record()
        if self.sharded:
            adapter.wait_for_saves()


def _poison_padding(engine):
    """Nothing may depend on the elements between a bucket's parameters."""
    with modes.internal():
        for bucket in buckets_of(engine):
            if bucket._gather is not None:
                continue
            weights, gaps = bucket.weights, torch.ones(bucket.layout.numel, dtype=torch.bool)
            for layout in bucket.layout.params:
                gaps[layout.span] = False
            flat = None if bucket.writes.watching else weights.flat  # there it would pass for a write
            for tensor in (flat, weights.shard, weights.master, bucket.writes.fetched):
                if tensor is not None:
                    mask = gaps if len(tensor) == len(gaps) else gaps[bucket.layout.own]
                    tensor.data.masked_fill_(mask.to(tensor.device), torch.nan)


@contextlib.contextmanager
def _new_memory_is_nan():
    """torch.utils.deterministic.fill_uninitialized_memory is on by default, and acts only in this mode."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1).isnan()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def check(program, folder):
    """Runs on every rank."""
    plain, sharded = Job(program, Run(), folder), Job(program, Run(program.settings), folder)
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        plain.interpret()
        sharded.verdicts, expected = plain.verdicts, plain.run.records
        torch.manual_seed(0)
        try:
            # Batches this small outnumber the device's lanes, so the CPU gets some even of a tiny model.
            with slow_link(batch=6), _new_memory_is_nan(), mock.patch.object(replay, "_CAUTION", 1):
                sharded.interpret()
        except zero_core.ZeroError as error:
            if not (plain.ambiguous and "did not zero, clip or edit it alike" in str(error)):
                raise
            expected = expected[: len(sharded.run.records)]
            adapter.wait_for_saves()
    tensors = [
        leaf.flatten() for leaf in torch_tensors.tree_leaves(plain.run.records) if isinstance(leaf, torch.Tensor)
    ]
    assert torch.cat(tensors).isfinite().all(), "NaN would pass for any NaN"
    assert_same(sharded.run.records, expected)
