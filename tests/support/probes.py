"""Ways to watch what the engine does and says."""

import contextlib
import warnings
from unittest import mock

import torch

import zero_core
from tests.support.ranks import DEVICE
from zero_core._comm.communicator import Communicator
from zero_core._grads.reducer import GradReducer
from zero_core._model.services import services_for


def rounds():
    return services_for(zero_core.ZeroConfig(), torch.device(DEVICE)).coordinator.rounds


def buckets_of(engine):
    return list(dict.fromkeys(zparam.bucket for zparam in engine._params.zparams if zparam.bucket))


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if "plain-zero" in str(warning.message)]


@contextlib.contextmanager
def exchanges():
    """The kinds of those that this rank makes in here: "exchange" blocks, and "start_exchange" does not."""
    made = []

    def counted(name):
        stock = getattr(Communicator, name)
        return mock.patch.object(Communicator, name, lambda *args: (made.append(name), stock(*args))[1])

    with counted("exchange"), counted("start_exchange"):
        yield made


@contextlib.contextmanager
def watching_enqueued(look):
    """What `look` says of each gradient that goes to wait for its bucket in here. A mock would keep them alive."""
    seen, stock = [], GradReducer.enqueue
    with mock.patch.object(GradReducer, "enqueue", lambda *args: (seen.append(look(args[-1])), stock(*args))):
        yield seen


def forget_leftover_models():
    """For a test with a mesh of its own. Torch's hooks can keep an earlier test's model alive on warm ranks."""
    services_for(zero_core.ZeroConfig(), torch.device(DEVICE)).models.clear()
