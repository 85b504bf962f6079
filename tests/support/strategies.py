"""Draws the programs of programs.py. The first choice of each is the plainest, which is where shrinking leads."""

from hypothesis import strategies as st

from tests.support.program_models import OPTIMIZERS, Weight
from tests.support.programs import (
    EDITS,
    Backward,
    Clip,
    Collective,
    Edit,
    Evaluate,
    Load,
    LoadElsewhere,
    Pass,
    Pause,
    Program,
    Read,
    Save,
    SaveAlone,
    ShardAgain,
    Step,
    Swap,
    Toggle,
    Zero,
)


def _pick(*choices):
    return st.sampled_from(choices)


def _tuples(elements, least, most):
    return st.lists(elements, min_size=least, max_size=most).map(tuple)


def _weighted(*pairs):
    """`one_of` would drop the repeats."""
    return st.sampled_from([strategy for count, strategy in pairs for _ in range(count)]).flatmap(lambda each: each)


@st.composite
def _settings(draw):
    stage = draw(_pick(2, 3, 3, 1))
    settings = {"stage": stage, "bucket_mb": draw(_pick(64, 0.002, 0.0005, 0.00001)), "timeout": 30}
    if stage == 3:
        settings["resident_fraction"] = draw(_pick(0, 0, 0.05, 0.4, 1))
        if draw(_rarely):
            settings["offload_params"] = True
    if draw(_pick(False, True)):
        settings |= {"offload_optimizer": True, "offload_fraction": draw(_pick(1, 1, 1, 0.7, 0.3, 0))}
    if draw(_rarely):
        settings["hold_in_no_sync"] = stage != 1
    return settings


_rarely, _number, _rank = _pick(False, False, False, True), st.integers(0, 11), st.integers(0, 3)
_weights = st.builds(
    Weight,
    _pick((5,), (7, 13), (), (0,), (1,), (16,), (33,), (3, 5), (17, 19), (4, 16), (0, 3), (2, 3, 1, 5)),
    _pick(*["plain"] * 6, "turned", "turned", "double", "idle"),
    _pick(*[False] * 5, True),
    _weighted((6, st.none()), (1, _number)),
)
_routes = _weighted((1, st.just((0, 1, 2, 3))), (2, _tuples(st.integers(0, 3), 1, 4)))
_passes = st.builds(
    Pass,
    _routes,
    _pick(None, None, None, None, (1, False), (1, True), (2, False), (2, True)),
    _rarely,
    _pick(*[0] * 7, 0.003),
)
_backwards = st.builds(
    Backward,
    _weighted(
        (3, st.tuples(_tuples(_passes, 1, 2))),
        (2, _tuples(st.tuples(_passes), 2, 4)),
        (2, _tuples(_tuples(_passes, 0, 3), 2, 4)),
    ),
    _rarely,
)
_clips = st.builds(Clip, _pick("2", "2", "value", "inf", "1"), _pick(0.02, 0.02, 0.3, 100.0), _pick(None, False, True))
_zeros = st.builds(Zero, _pick("optimizer", "model", "hand"), _pick(True, True, False))
_swaps = st.builds(
    Swap,
    _pick(*EDITS),
    _tuples(_number, 1, 4),
    _weighted((1, st.none()), (2, _rank)),
    _pick("weights", "state_dict", "forward", "save"),
    _pick("copy", "assign", "load_state_dict"),
)
# Where rank 0 does not block, it serves nobody, so that kind comes only after the ranks have met.
_collectives = _weighted(
    (3, st.builds(Collective, _pick("barrier", "all_reduce", "objects")).map(lambda each: (each,))),
    (1, st.just((Collective("barrier"), Collective("mixed")))),
)
_others = _weighted(
    (3, st.builds(Edit, _pick(*EDITS), _tuples(_number, 1, 3))),
    (3, st.builds(Toggle, _tuples(_number, 1, 3), _weighted((3, st.none()), (1, _rank)))),
    (1, st.builds(Pause, _rank, _pick(0.002, 0.01))),
    (1, st.builds(Evaluate, _tuples(_tuples(_routes, 0, 2), 1, 3), st.booleans())),
    (1, st.builds(Read, _pick("weights", "state_dict", "optimizer"), _rank)),
    (1, st.builds(Save, _rarely)),
    (2, st.builds(SaveAlone, _rank, _rarely)),
    (4, _swaps),
    (1, st.builds(Load, _pick(True, True, False), st.none() | _settings())),
    (1, st.builds(LoadElsewhere, _pick(1, 2, 3), _settings())),
    (2, st.builds(ShardAgain, _settings(), _pick(None, "whole", "lazy", "step"))),
)


@st.composite
def _steps(draw):
    """The usual order, with anything at all put in between."""
    sometimes = _weighted((3, st.just(())), (1, _collectives))
    before = [*draw(_tuples(_others, 0, 2)), *draw(sometimes), draw(_backwards), *draw(sometimes)]
    before += draw(_weighted((2, st.just(())), (1, _tuples(st.one_of(_backwards, _clips, _zeros, _others), 1, 3))))
    before += draw(_tuples(_clips, 0, 1))
    after = draw(_weighted((3, st.tuples(_zeros)), (1, st.just(()))))
    after += draw(_weighted((3, st.just(())), (1, st.tuples(st.builds(Load)))))
    return Step(tuple(before), after, draw(_pick(*[1] * 9, 3)), draw(_rarely))


def programs(worlds):
    return st.builds(
        Program,
        _pick(*worlds),
        _settings(),
        _tuples(_tuples(_weights, 1, 3), 1, 4),
        _tuples(_pick(*["adamw"] * 5, *OPTIMIZERS), 1, 2),
        _tuples(_steps(), 1, 3),
        _pick(True, True, False),
        _rarely,
    )
