"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank, once for each world size."""

import gc
import inspect
import os

import pytest

os.environ.setdefault("USE_HUB_KERNELS", "0")
if os.environ.get("ZERO_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

pytest.register_assert_rewrite("tests.support")

from tests.support import combinations, ranks  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every combination of arguments, and the exhaustive tests")


def pytest_collection_modifyitems(config, items):
    by_name = config.option.keyword or any("::" in arg for arg in config.args)
    if not config.getoption("--all") and not by_name:
        kept = combinations.covering(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # Every save, load and detach collects garbage, and would otherwise go through all the libraries.


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*worlds, fresh=False): run the body on that many real ranks")
    config.addinivalue_line("markers", "crowded: on a GPU too it runs on more than two ranks, which is slow")
    config.addinivalue_line("markers", "exhaustive: slow, and close to another test; it runs only with --all")
    config.addinivalue_line("markers", "sampled(slice): the cases that run without --all")


@pytest.fixture(autouse=True)
def world():
    return None


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        takes_all = ranks.DEVICE == "cpu" or metafunc.definition.get_closest_marker("crowded")
        worlds = [world for world in mark.args if takes_all or world <= 2]
        metafunc.parametrize("world", worlds, ids=[f"{world}ranks" for world in worlds])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if mark := pyfuncitem.get_closest_marker("ranks"):
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
        ranks.run(pyfuncitem.funcargs["world"], pyfuncitem.function, **mark.kwargs, **arguments)
        return True
    return None


def pytest_sessionfinish():
    ranks.close_all()
    gc.unfreeze()  # Otherwise Triton reports its objects as leaked at exit.
