"""The readers of settings and checkpoints give the right result, or an error that names the cause and changes nothing.

budget.py says how to run more examples.
"""

import argparse
import codecs
import contextlib
import copy
import io
import json
import math
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import zero_core
from accelerate_zero._plugin import FLAGS, launch_settings
from accelerate_zero._yaml import read_yaml
from tests.support import budget, ranks
from tests.support.harness import Run, adamw, assert_same, settings_for
from zero_core import ZeroConfig, ZeroError
from zero_core._checkpoint import format as checkpoint_format
from zero_core._commands import _cli
from zero_core._settings import _deepspeed, _keys, _sections, build_optimizer, build_scheduler
from zero_core._settings._loss_scaler import LossScaler

pytestmark = budget.timeout

NUMBERS = [0, 1, 2, 3, -1, 7, 0.5, 2.0, 1e300, 2**31, 2**40, 2**63, 10**400, math.inf, math.nan]
WORDS = ["", "auto", "none", "true", "cpu", "nvme", "fp16", "linear", "3", "1e999", "adam", "x", "\0", "..", "\ud800"]
LEAVES = [None, True, False, *NUMBERS, *WORDS]
leaves = st.sampled_from(LEAVES) | st.text(max_size=4)
junk = leaves | st.lists(leaves, max_size=3) | st.dictionaries(st.sampled_from(["enabled", "a"]), leaves, max_size=2)
positions = st.integers(0, 2**16)


def splices(pieces):
    """Where, how many bytes to take out, and what to put in."""
    inserts = st.sampled_from([piece.encode() for piece in pieces]) | st.binary(max_size=3)
    return st.lists(st.tuples(positions, st.sampled_from([0, 0, 1, 5, 2**16]), inserts), min_size=1, max_size=3)


def spliced(content, edits):
    for position, count, new in edits:
        position %= len(content) + 1
        content = content[:position] + new + content[position + count :]
    return content


def nested(dotted):
    tree = {}
    for key, value in dotted.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node[parent] = node = dict(node[parent]) if isinstance(node.get(parent), dict) else {}
        node[name] = value
    return tree


@contextlib.contextmanager
def refusals_name(*sources):
    try:
        yield
    except (ValueError, OSError) as error:
        assert any(str(source) in str(error) for source in sources), f"names none of {sources}: {error!r:.300}"


# Settings

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "no": None}


@st.composite
def valid_configs(draw):
    """A DeepSpeed config as dotted keys, and the fields that it means."""
    stage, precision = draw(st.integers(1, 3)), draw(st.sampled_from(list(DTYPES)))
    offload, clip, steps = draw(st.booleans()), draw(st.sampled_from([None, 0.5, 2])), draw(st.integers(1, 9))
    spell = draw(st.sampled_from([lambda value: value, str, lambda value: f" {value} ".upper()]))
    dotted = {
        "zero_optimization.stage": spell(stage),
        "zero_optimization.offload_optimizer.device": spell("cpu" if offload else "none"),
        "fp16.enabled": spell(precision == "fp16"),
        "bf16.enabled": spell(precision == "bf16"),
        "gradient_clipping": spell(clip or "auto"),
        "gradient_accumulation_steps": spell(steps),
        "optimizer.type": spell(draw(st.sampled_from(["AdamW", "SGD"]))),
        "optimizer.params.lr": spell(0.01),
        "scheduler.type": draw(st.sampled_from(["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])),
        "scheduler.params.warmup_num_steps": spell(2),
        "_note": draw(st.sampled_from(["// /* # ,}", 'a \\" ,]', "é"])),
    }
    if dotted["scheduler.type"] != "WarmupLR":
        dotted["scheduler.params.total_num_steps"] = 4
    fields = {"stage": stage, "offload_optimizer": offload, "param_dtype": DTYPES[precision]}
    return dotted, fields | {"gradient_clipping": clip, "gradient_accumulation_steps": steps}


PARAMS = {f"{kind}.params.{key}" for kind, by in _sections._PARAMS.items() for types in by.values() for key in types}
keys = st.one_of(*(st.sampled_from(sorted(names)) for names in (_keys.HONOURED, PARAMS, _keys.SECTIONS, _keys.ALL)))
changes = st.dictionaries(keys, junk, min_size=1, max_size=2)
JSON_PIECES = [*'{}[]",:\\\n#', "//", "/*", "*/", "null", "NaN", "1e999", "9" * 5000, "[" * 5000, '"stage": 1,']


def use(config):
    """As a framework would. What was accepted must work, or be refused for a named reason."""
    sections, script = config.sections, {"lr": 0.1, "warmup_num_steps": 3, "total_num_steps": 9}
    json.dumps(sections.scaler, allow_nan=False)
    scaler = LossScaler("cpu", **sections.scaler or {})
    assert scaler.scale(torch.ones(())).isfinite()
    model = nn.ParameterList([torch.ones(1)])
    optimizer = torch.optim.SGD(model, 0.1)
    if sections.optimizer:
        optimizer = build_optimizer(sections.optimizer, model.parameters(), script, config.source, [model])
    if sections.scheduler:
        schedule = build_scheduler(sections.scheduler, optimizer, script, config.source)
        for _ in range(5):
            optimizer.step()
            schedule.step()


def assert_fields(config, fields):
    assert {name: getattr(config, name) for name in fields} == fields


def refusal_of(dotted):
    """The error's message, or None if the config is accepted and works."""
    try:
        use(ZeroConfig.from_deepspeed(nested(dotted)))
    except ValueError as error:
        return str(error)
    return None


NONSENSE = [-2, 10**400, math.inf, math.nan, "1e999", "x", "nvme", "\0", "\ud800", [0.5] * 3, [[0.5, 0.5]]]
# The only keys that take any of those, as they do in DeepSpeed.
TAKEN = {"gradient_clipping": [-2, 10**400, math.inf, "1e999"], "warmup_type": ["x", "nvme", "\0", "\ud800"]}
TAKEN |= {"nvme_path": ["1e999", "x", "nvme"], "device": ["nvme"]}
# An ordinary value for each key that does not take 1.
ORDINARY = {
    "communication_data_type": "fp16",
    "bf16.bf16_master_weights_and_grads": 0,
    "bf16.bf16_optimizer_states": 0,
    "torch_autocast.dtype": "bf16",
    "zero_optimization.offload_optimizer.device": "cpu",
    "zero_optimization.offload_param.device": "cpu",
    "optimizer.type": "SGD",
    "optimizer.params": {"lr": 0.5},
    "optimizer.params.betas": [0.5, 0.5],
    "optimizer.params.momentum": 0.5,
    "optimizer.params.ns_method": "gram",
    **dict.fromkeys((f"optimizer.params.{name}" for name in ("amsgrad", "nesterov", "per_head_muon")), 0),
    "scheduler.type": "WarmupDecayLR",
    "scheduler.params": {"total_num_steps": 4},
    "scheduler.params.warmup_type": "linear",
    "scheduler.params.cycle_min_mom": 0.5,
    "scheduler.params.cycle_max_mom": 0.5,
}


def check_every_odd_value(base, key):
    """Chance seldom brings one key and one value together."""
    section, _, name = key.rpartition(".")
    if name in ("device", "nvme_path"):
        base = base | {"zero_optimization.stage": 3, f"{section}.device": "nvme", f"{section}.nvme_path": "folder"}
    assert refusal_of(base | {key: "folder" if name == "nvme_path" else ORDINARY.get(key, 1)}) is None
    for value in NONSENSE:
        refusal = refusal_of(base | {key: value})
        if value in TAKEN.get(name, ()):
            assert refusal is None, (key, value, refusal)
        else:
            assert refusal and "the DeepSpeed config" in refusal and name in refusal, (key, value, refusal)
    for value in (*LEAVES, [], {"a": 1}):
        refusal = refusal_of(base | {key: value})
        assert refusal is None or "the DeepSpeed config" in refusal, (key, value, refusal)


@pytest.mark.filterwarnings("ignore:plain-zero")
def test_every_honoured_key_with_every_odd_value():
    base = {"torch_autocast.enabled": True, "optimizer.type": "Adam", "scheduler.type": "WarmupCosineLR"}
    for key in sorted(_keys.HONOURED):
        check_every_odd_value(base | {"scheduler.params.total_num_steps": 4}, key)


@pytest.mark.filterwarnings("ignore:plain-zero")
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, by in _sections._PARAMS.items() for name in by])
def test_every_parameter_with_every_odd_value(kind, name):
    params = _sections._PARAMS[kind][name]
    required = params.keys() & {"total_num_steps", "cycle_min_lr", "cycle_max_lr"}
    for key in params:
        base = {f"{kind}.type": name} | {f"{kind}.params.{each}": 4 for each in required}
        check_every_odd_value(base, f"{kind}.params.{key}")


@budget.examples(300)
@given(valid_configs(), changes)
def test_deepspeed_dict(valid, changed):
    tree = nested(valid[0] | changed)
    before = repr(tree)
    with refusals_name("the DeepSpeed config"):
        config = ZeroConfig.from_deepspeed(tree)
        use(config)
        if not any(key.startswith(("zero_opt", "fp16", "bf16", "torch_autocast", "gradient_")) for key in changed):
            assert_fields(config, valid[1])
    assert repr(tree) == before


@budget.examples(100)
@given(
    valid_configs(),
    st.sampled_from(["\n", "\r\n", "\r", ' // a "note\n', " # it's {\n", " /* , */ "]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_deepspeed_file_as_people_write_it(tmp_path, valid, line_end, encoding, last_commas):
    lines = json.dumps(nested(valid[0]), indent=1, ensure_ascii=False).splitlines()
    ends = ["," * (last_commas and following.strip().startswith("}")) for following in [*lines[1:], ""]]
    (path := tmp_path / "ds.json").write_bytes(codecs.encode(line_end.join(map(str.__add__, lines, ends)), encoding))
    assert_fields(config := ZeroConfig.from_deepspeed(path), valid[1])
    use(config)


@budget.examples(200)
@given(valid_configs(), splices(JSON_PIECES))
def test_deepspeed_file_damaged(tmp_path, valid, edits):
    (path := tmp_path / "ds.json").write_bytes(content := spliced(json.dumps(nested(valid[0])).encode(), edits))
    with refusals_name(path):
        use(config := ZeroConfig.from_deepspeed(path))
        with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):  # a strict reader must agree, if it can
            assert config == ZeroConfig.from_deepspeed(json.loads(content))


def from_yaml(path):
    settings = launch_settings(read_yaml(path), path, argparse.Namespace(), path.parent)
    config = ZeroConfig(**_deepspeed.read(settings["deepspeed"], settings["source"] or str(path), quiet=True))
    json.dumps(settings)  # the launcher passes them on this way
    return config


YAML_VALUES = [
    *"~ 3 cpu auto [] {} [1] {a} 2001-13-45 2001-01-01 0x_ 1:2:3 .inf .nan *a &a = ds.json . missing.json".split(),
    *(f"!!{tag} {value}" for tag in ("int", "float", "bool", "timestamp", "binary", "set", "map") for value in "x "),
    *("&a [*a]", "{? [1] : 2}", "{<<: {a: 1}}", '"\\0"', '"\\ud800"', "9" * 5000, "0x" + "f" * 5000, "x" * 5000),
]
# Each line holds the one before it nine times.
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(7))


@budget.examples(400)
@given(
    st.dictionaries(st.sampled_from(FLAGS), st.sampled_from(YAML_VALUES), max_size=2),
    st.none() | changes,
    st.just([]) | splices([*":-[]{}&*!|>#\t\n'\"", "  ", "---\n", "? "]),
)
@example({}, None, [])
@example({"zero_stage": "3", "gradient_accumulation_steps": "3", "offload_optimizer_device": "cpu"}, None, [])
@example({}, None, [(0, 0, f"{ALIASES}? *a7\n: 1\n".encode())])
def test_accelerate_yaml_damaged(tmp_path, values, file, edits):
    values = {"zero_stage": 2} | ({} if file is None else {"deepspeed_config_file": "ds.json"}) | values
    text = "use_cpu: true\ndeepspeed_config:\n" + "".join(f"  {key}: {value}\n" for key, value in values.items())
    (tmp_path / "ds.json").write_text(json.dumps(nested(file or {})))
    (path := tmp_path / "launch.yaml").write_bytes(content := spliced(text.encode(), edits))
    config = None
    with refusals_name(tmp_path):
        config = from_yaml(path)
    if values == {"zero_stage": 2} and not edits:
        assert config is not None
    if config is not None:
        # What is accepted must mean what PyYAML's stock reader sees in it.
        try:
            section = yaml.safe_load(content).get("deepspeed_config") or {}
        except yaml.YAMLError:  # It is stricter about encodings and tabs.
            return
        if type(stage := section.get("zero_stage")) is int:
            assert config.stage == max(stage, 1)
        if type(steps := section.get("gradient_accumulation_steps")) is int:
            assert config.gradient_accumulation_steps == steps
        if section.get("offload_optimizer_device") == "cpu":
            assert config.offload_optimizer


@budget.examples(50)
@given(valid_configs(), st.sets(st.sampled_from(["stage", "device", "gradient_clipping"])), st.booleans())
def test_accelerate_yaml_and_its_file_add_up(tmp_path, valid, moved, capitals):
    (dotted, fields), section = valid, {"deepspeed_config_file": "ds.json"}
    names = {"stage": "zero_stage", "device": "offload_optimizer_device", "gradient_clipping": "gradient_clipping"}
    for key in list(dotted):
        if (last := key.rpartition(".")[2]) in moved:
            section[names[last]], dotted[key] = dotted[key], "auto"
    (tmp_path / "ds.json").write_text(json.dumps(nested({k.upper() if capitals else k: v for k, v in dotted.items()})))
    (path := tmp_path / "launch.yaml").write_text(yaml.safe_dump({"deepspeed_config": section}))
    assert_fields(from_yaml(path), fields)


# Checkpoints


def trained(seed, stage):
    """No tensor is square, so no single change to a manifest describes other values that would fit."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    model.gain, model.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.zeros(0, 3))
    optimizer = adamw(model.to(ranks.DEVICE).parameters())
    engine = zero_core.shard(model, optimizer, **settings_for(stage))
    batch = torch.randn(4, 5).to(ranks.DEVICE) + dist.get_rank()
    (model(batch).sin().sum() * model.gain + model.empty.sum()).backward()
    optimizer.step()
    return engine, optimizer


def state_of(engine, optimizer):
    (run := Run()).note([engine.full_state_dict(), optimizer.state_dict()])
    return run.records[0]


def save_original(folder):
    engine, optimizer = trained(0, 2)
    engine.save(folder / "checkpoint", extra=torch.arange(3))
    torch.save(state_of(engine, optimizer), folder / f"expected{dist.get_rank()}.pt")
    engine.barrier()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    ranks.run(2, save_original, folder=(folder := tmp_path_factory.mktemp("original")))
    return folder


def read_damaged(original, folder, stage):
    expected, (engine, optimizer) = torch.load(original / f"expected{dist.get_rank()}.pt"), trained(1, stage)
    before = state_of(engine, optimizer)
    try:
        assert_same(engine.load(folder).clone(), torch.arange(3), 0)
    except ZeroError as error:
        assert str(folder) in str(error) and "Error:" not in str(error), error  # as in "KeyError:", passed on
        assert_same(state_of(engine, optimizer), before, 0)
    else:
        assert_same(state_of(engine, optimizer), expected, 0)
    engine.barrier()

    out = folder.with_name("out")
    for command in (
        [["export", folder, out]] if dist.get_rank() == 0 else [["inspect", folder, "--quick"], ["inspect", folder]]
    ):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said := io.StringIO()):
            failed = _cli.main(list(map(str, command)))
        assert not failed or str(folder) in said.getvalue(), said.getvalue()
        if command[0] == "export" and failed:
            assert [path.name for path in folder.parent.iterdir()] == [folder.name]
        elif command[0] == "export":  # only the manifest knows an empty tensor's shape and dtype
            exported = load_file(out / "model.safetensors")
            assert not exported.pop("empty").numel()
            assert_same(exported, {name: value for name, value in expected[0].items() if name != "empty"}, 0)


@contextlib.contextmanager
def damaging(original, stage):
    with tempfile.TemporaryDirectory() as parent:
        yield Path(shutil.copytree(original / "checkpoint", folder := Path(parent, "checkpoint")))
        ranks.run(2, read_damaged, original=original, folder=folder, stage=stage)


@contextlib.contextmanager
def editing_manifest(folder, reseal=True):
    path = folder / checkpoint_format.MANIFEST
    manifest = json.loads(path.read_text())
    checksum = manifest.pop("crc32")
    yield manifest
    path.write_text(json.dumps(manifest | {"crc32": checkpoint_format._checksum(manifest) if reseal else checksum}))


stages = st.sampled_from([2, 3])


@budget.examples(25)
@given(st.integers(0, 5), st.sampled_from(["gone", "folder", "cut", "swapped"]) | splices("\0{"), positions, stages)
def test_checkpoint_with_a_damaged_file(original, number, damage, position, stage):
    with damaging(original, stage) as folder:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        content = (path := files[number]).read_bytes()
        path.unlink()
        if damage == "folder":
            path.mkdir()
        elif damage == "swapped":
            shutil.copy(files[number - 1], path)
        elif damage == "cut":  # before its checksum was taken
            path.write_bytes(content[: position % len(content)])
            if path.name != checkpoint_format.MANIFEST:
                with editing_manifest(folder) as manifest:
                    manifest["files"][path.relative_to(folder).as_posix()] = checkpoint_format.describe_file(path)
        elif damage != "gone":
            path.write_bytes(spliced(content, damage))


def places(node, path=()):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*path, key), node
        yield from places(value, (*path, key))


def role(path):
    """A place in the manifest, whichever file or tensor it is about."""
    return path[0], len(path), *(key for key in path[2:] if isinstance(key, str))


@budget.examples(40)
@given(
    st.integers(0, 19),
    positions,
    st.sampled_from(["drop", "more", "less", "twice", "other", "other"]) | st.tuples(junk | st.just("int32")),
    st.sampled_from([True] * 9 + [False]),
    stages,
)
def test_checkpoint_with_a_changed_manifest(original, kind, position, change, reseal, stage):
    with damaging(original, stage) as folder, editing_manifest(folder, reseal) as manifest:
        roles = sorted({role(path) for path, _ in places(manifest)})
        alike = [(path[-1], parent) for path, parent in places(manifest) if role(path) == roles[kind % len(roles)]]
        key, parent = alike[position % len(alike)]
        if change == "drop":
            del parent[key]
        elif change == "other":
            other_key, other_parent = alike[position // len(alike) % len(alike)]
            parent[key] = copy.deepcopy(other_parent[other_key])
        elif isinstance(change, tuple):
            (parent[key],) = change
        elif isinstance(value := parent[key], int):
            parent[key] = {"more": value + 1, "less": value - 1, "twice": value * 2}[change]
        elif isinstance(value, list | str):
            parent[key] = {"more": value + value[-1:], "less": value[:-1], "twice": value * 2}[change]
