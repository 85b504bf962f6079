"""How many examples the Hypothesis tests run. By default few, and always the same ones.

ZERO_TEST_PROGRAMS=N runs N generated programs and scales the fuzzing with it. ZERO_TEST_SEED=S draws other examples.
ZERO_TEST_SHRINK=0 reports a failure as it was found.
"""

import os

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase

DEFAULT_PROGRAMS = 24
PROGRAMS = int(os.environ.get("ZERO_TEST_PROGRAMS", DEFAULT_PROGRAMS))
SEED = int(os.environ.get("ZERO_TEST_SEED", 0))

timeout = pytest.mark.timeout(0 if PROGRAMS > DEFAULT_PROGRAMS else 600)


def examples(by_default):
    """Decorates a `@given` function."""
    settings = hypothesis.settings(
        max_examples=max(by_default * PROGRAMS // DEFAULT_PROGRAMS, 1),
        phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * (os.environ.get("ZERO_TEST_SHRINK") != "0")],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    return lambda test: hypothesis.seed(SEED)(settings(test))
