"""For tests of `sharded_init`, whose models are too small for it to bother with."""

import contextlib
from unittest import mock

import torch

from tests.support.checkpoint_cases import on_rank_0
from zero_core._model import save_pretrained
from zero_core._params import init_keeper, init_shards
from zero_core._stage3.gather_on_access import GatherOnAccess
from zero_core._storage import spill


@contextlib.contextmanager
def everything_counts():
    with contextlib.ExitStack() as stack:
        for module in (init_keeper, save_pretrained, spill):
            stack.enter_context(mock.patch.object(module, "SMALLEST", 0))
        yield


def share_released(model):
    params = list(model.parameters())
    return sum(param.nbytes for param in params if isinstance(param, GatherOnAccess)) / sum(p.nbytes for p in params)


@contextlib.contextmanager
def peak_of_whole():
    """Yields a list of how many of its parameters `sharded_init` had whole, each time that it released one."""
    counts, release = [0], init_keeper.InitKeeper._release
    others = {key for key, entry in init_shards.ENTRIES.items() if not entry.is_released}

    def counting(keeper, entry):
        counts.append(sum(not e.is_released for key, e in list(init_shards.ENTRIES.items()) if key not in others))
        release(keeper, entry)

    with mock.patch.object(init_keeper.InitKeeper, "_release", counting):
        yield counts


def pretrained(model, folder, file="safetensors"):
    def save():
        if file == "safetensors":
            model.save_pretrained(folder / "pretrained")
        else:
            model.config.save_pretrained(folder / "pretrained")
            torch.save(model.state_dict(), folder / "pretrained" / "pytorch_model.bin")

    on_rank_0(save)
    return folder / "pretrained"
