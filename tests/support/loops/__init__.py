"""Programs that are correct in plain PyTorch. test_loops.py runs each function of these modules at every stage."""

import inspect

from tests.support.loops import backward, checkpointing, gradients, graphs, models, weights

LOOPS = {
    name: function
    for module in (backward, checkpointing, gradients, graphs, models, weights)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
NAMES = sorted(LOOPS)
