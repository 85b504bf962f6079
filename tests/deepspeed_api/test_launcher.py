"""`deepspeed-zero` and `python -m deepspeed_zero`. A stand-in for ssh runs each machine's command here."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from deepspeed_zero import _launch, _launch_slots, _launch_ssh
from tests.support.processes import ROOT, starts_ranks
from tests.support.ranks import free_port

SSH = """#!/bin/bash
options=()
while [[ $1 == -* ]]; do options+=("$1" "$2"); shift 2; done
machine=$1; shift
[[ $machine == unreachable ]] && exit 255
[[ $* == "hostname -I" ]] && { printf 'Welcome\\n127.0.0.1 ::1\\n'; exit; }
cd /
# As with ssh, the command gets a fresh environment, and does not end just because this process does.
env -i PATH="$PATH" CUDA_VISIBLE_DEVICES= MACHINE="$machine" OPTIONS="${options[*]}" setsid sh -c "$*" <&0 &
wait $!
"""
REPORT = """
import importlib.util, json, os, sys
found = importlib.util.find_spec("deepspeed")
report = {"argv": sys.argv[1:], "env": dict(os.environ), "early": sorted({"torch", "accelerate"} & set(sys.modules))}
report["ours"] = found is not None and found.origin is None
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump(report, file)
print("hello from", os.environ["RANK"])
"""
WAIT = """
import os, pathlib, sys, time
pathlib.Path(f"part{os.environ['RANK']}").write_text(str(os.getpid()))
os.rename(f"part{os.environ['RANK']}", f"pid{os.environ['RANK']}")
while not (os.environ["RANK"] == "2" and os.path.exists("fail")):
    time.sleep(0.05)
sys.exit(7)
"""
CHILDREN = """
import multiprocessing, os, subprocess, sys

def package():
    from deepspeed.ops.adam import FusedAdam
    import deepspeed
    return deepspeed.__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply(package)
    code = "import deepspeed, sys; print(deepspeed.__name__, sys.own)"
    started = subprocess.check_output([sys.executable, "-c", code])
    print("found:", package(), spawned, started.decode().strip(), sys.argv[1:], os.environ.get("RANK"))
"""
AWKWARD = [
    "two words",
    "",
    "$(touch ran)",
    "`touch ran`; touch ran",
    "$HOME ${local_rank} $$",
    'it\'s "so"',
    "a\nb",
    "*",
]


@pytest.fixture
def folder(tmp_path):
    """A working directory with an awkward name, the stand-in for ssh, and a DeepSpeed that must not be imported."""
    (work := tmp_path / "my $work; 'x'").mkdir()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ssh").write_text(SSH)
    (tmp_path / "bin/ssh").chmod(0o755)
    (tmp_path / "installed/deepspeed").mkdir(parents=True)
    (tmp_path / "installed/deepspeed/__init__.py").write_text("raise SystemExit('the real DeepSpeed')")
    (tmp_path / "installed/sitecustomize.py").write_text("import sys; sys.own = 'kept'")
    for name, text in {"report.py": REPORT, "wait.py": WAIT, "children.py": CHILDREN}.items():
        (work / name).write_text(text)
    (work / "hosts").write_text("# two machines\nfirst slots=2\n\nsecond slots=3  # the larger\n")
    return work


def start(folder, *arguments, module="deepspeed_zero._launch", **variables):
    paths = [folder.parent / "installed", ROOT, ROOT / "kernels"]
    environment = os.environ | {
        "PATH": f"{folder.parent / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HOME": str(folder.parent),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", module, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment | variables, **pipes)


def run(folder, *arguments, status=0, **options):
    process = start(folder, *arguments, **options)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == status, output
    return output


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def values(folder, names):
    return [" ".join(report["env"][name] for name in names.split()) for report in reports(folder)]


@starts_ranks
def test_ranks_get_deepspeeds_variables_and_argument(folder):
    run(folder, "--num_gpus=3", "--master_port", 1234, "report.py", "--num_gpus", *AWKWARD)
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_SIZE CROSS_RANK CROSS_SIZE MASTER_ADDR MASTER_PORT"
    assert values(folder, names) == [f"{rank} {rank} 3 3 0 1 127.0.0.1 1234" for rank in range(3)]
    for rank, report in enumerate(reports(folder)):
        assert report["argv"] == [f"--local_rank={rank}", "--num_gpus", *AWKWARD]
        assert report["ours"] and not report["early"]


@starts_ranks
@pytest.mark.exhaustive
def test_a_hostfile_through_ssh(folder):
    (folder.parent / ".deepspeed_env").write_text("A=home\nB=home\n")
    (folder / ".deepspeed_env").write_text('# a comment\n\nB="two words"\nC=$MACHINE/$(touch ran)=\n')
    (folder / "set up.sh").write_text("export D=sourced")
    flags = "-H", "hosts", "--exclude", "second:1", "--ssh_port", 2222, "--venv_script", "set up.sh", "--module"
    run(folder, *flags, "report", *AWKWARD, NCCL_DEBUG="a 'b'", PRIVATE="stays here")
    names = "MACHINE RANK LOCAL_RANK WORLD_SIZE CROSS_RANK CROSS_SIZE MASTER_ADDR CUDA_VISIBLE_DEVICES"
    assert values(folder, names) == [
        *(f"first {rank} {rank} 4 0 2 127.0.0.1 0,1" for rank in (0, 1)),
        *(f"second {rank + 2} {rank} 4 1 2 127.0.0.1 0,2" for rank in (0, 1)),
    ]
    assert values(folder, "A B C D NCCL_DEBUG")[3] == "home two words second/$(touch ran)= sourced a 'b'"
    last = reports(folder)[3]
    assert last["argv"] == ["--local_rank=1", *AWKWARD] and last["ours"]
    assert "-p 2222" in last["env"]["OPTIONS"] and "PRIVATE" not in last["env"]
    assert not (folder / "ran").exists()


@starts_ranks
@pytest.mark.exhaustive
def test_one_machines_share_of_a_program_with_logs(folder):
    (folder / "go").write_text(f'#!/bin/sh\nexec {sys.executable} report.py "$@"')
    (folder / "go").chmod(0o755)
    flags = "-H", "hosts", "--no_ssh", "--node_rank", 1, "--master_addr", "127.0.0.1", "--no_python", "--no_local_rank"
    assert run(folder, *flags, "-q", "--enable_each_rank_log", "my logs", "./go", *AWKWARD) == ""
    assert values(folder, "RANK LOCAL_RANK WORLD_SIZE") == ["2 0 5", "3 1 5", "4 2 5"]
    assert all(report["argv"] == AWKWARD and report["ours"] for report in reports(folder))
    logs = sorted((folder / "my logs").glob("*_rank?.log"))
    assert [log.read_text() for log in logs] == [f"hello from {rank}\n" for rank in (2, 3, 4)]


def eventually(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@starts_ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "stop", "status"),
    [
        ("--num_gpus 4", None, 7),
        ("--num_gpus 4", signal.SIGINT, 130),
        ("-H hosts --num_gpus 2", None, 7),
        ("-H hosts --num_gpus 2", signal.SIGINT, 130),
        ("-H hosts --num_gpus 2", signal.SIGKILL, -9),
    ],
)
def test_a_failing_rank_or_a_signal_ends_all(flags, stop, status, folder):
    launcher = start(folder, *flags.split(), "wait.py")
    eventually(lambda: len(list(folder.glob("pid?"))) == 4)
    ranks = [int(path.read_text()) for path in folder.glob("pid?")]
    if stop is None:
        (folder / "fail").touch()
    else:
        launcher.send_signal(stop)
    assert launcher.wait(25) == status
    if stop == signal.SIGKILL:
        launcher.communicate(timeout=25)  # This returns when no process holds the pipe any more.
    assert not any(map(psutil.pid_exists, ranks))


@starts_ranks
@pytest.mark.exhaustive
def test_an_unreachable_machine_ends_the_others(folder):
    (folder / "hosts").write_text("first slots=1\nunreachable slots=1")
    assert "unreachable ended with status 255" in run(folder, "-H", "hosts", "wait.py", status=255)


@starts_ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["launcher", "script", "module"])
def test_the_scripts_own_processes_import_ours_too(way, folder):
    if way == "launcher":
        output = run(folder, "--no_local_rank", "children.py", "-m")
    else:
        script = ["children.py"] if way == "script" else ["-m", "children"]
        output = run(folder, *script, "-m", module="deepspeed_zero", RANK="0")
    assert "found: deepspeed_zero deepspeed_zero deepspeed_zero kept ['-m'] 0" in output


@starts_ranks
@pytest.mark.exhaustive
def test_one_rank_under_srun(folder):
    slurm = {"PROCID": "8", "LOCALID": "0", "NODEID": "2", "STEP_NUM_TASKS": "11", "STEP_TASKS_PER_NODE": "4(x2),3"}
    slurm["STEP_NODELIST"] = "gpu[03-04,09]-a,other"
    run(folder, "report.py", module="deepspeed_zero", **{f"SLURM_{name}": value for name, value in slurm.items()})
    assert values(folder, "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR") == ["8 0 11 3 gpu03-a"]
    assert reports(folder)[0]["argv"] == []


@starts_ranks
@pytest.mark.exhaustive
def test_ranks_on_two_machines_connect(folder):
    (folder / "sum.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))\n"
        "print(f'sum {total}\\n', end='')\n"
        "dist.destroy_process_group()"
    )
    (folder / ".deepspeed_env").write_text("GLOO_SOCKET_IFNAME=lo")
    output = run(folder, "-H", "hosts", "-i", "first:1@second:0,2", "--master_port", free_port(), "sum.py")
    assert output.count("sum 6") == 3


@pytest.fixture
def planned(folder, monkeypatch):
    """Gives the slots of a launch on a machine with so many GPUs, or its exit status. It starts nothing."""

    def plan(flags, gpus=0, visible=None):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(_launch, "_DEFAULT_HOSTFILE", "absent")
        monkeypatch.setattr(_launch, "run_ranks", lambda job, machine: job.slots)
        monkeypatch.setattr(_launch_ssh.Ssh, "run", lambda ssh, job: ("ssh", job.slots))
        monkeypatch.setattr(_launch_slots, "installed_gpus", lambda: gpus)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return _launch.main(["--master_addr", "127.0.0.1", *flags.split(), "report.py"])

    return plan


@pytest.mark.parametrize(
    ("flags", "gpus", "visible", "slots"),
    [
        ("", 0, None, "0"),
        ("--include localhost:1,3", 0, None, "1,3"),
        ("", 4, None, "0,1,2,3"),
        ("", 4, "3,GPU-1f", "3,GPU-1f"),
        ("", 4, "", "0"),
        ("--num_gpus 2 --num_nodes 1", 4, "1,2,3", "1,2"),
        ("--include localhost:3,2", 4, "2,3", "2,3"),
        ("--exclude localhost:0 --hostfile None --launcher slurm --no_ssh_check", 3, None, "1,2"),
    ],
)
def test_the_slots_of_one_machine(flags, gpus, visible, slots, planned):
    assert planned(flags, gpus, visible) == {"localhost": slots.split(",")}


def test_the_slots_of_a_hostfile(planned):
    assert planned("-H hosts -i second:2,0@first") == ("ssh", {"first": ["0", "1"], "second": ["0", "2"]})
    assert planned("-H hosts -e first") == {"second": ["0", "1", "2"]}
    assert planned("-H hosts --num_nodes 1 --num_gpus 1 --force_multi") == ("ssh", {"first": ["0"]})


@pytest.mark.parametrize(
    ("flags", "hostfile", "message"),
    [
        ("--autotuning run", None, "--autotuning is not supported"),
        ("-H hosts --launcher OpenMPI", None, "--launcher OpenMPI is not supported"),
        ("-H hosts --launcher_args=-x", None, "--launcher_args is not supported"),
        ("--module --no_python", None, "Keep one"),
        ("-i localhost --num_gpus 1", None, "cannot be combined"),
        ("--num_nodes 2", None, "needs a hostfile"),
        ("--num_gpus 3", None, "only these GPUs are visible: 0,1"),
        ("--num_gpus 99999999999", None, "at most 1024"),
        ("--master_port 70000", None, "from 1 to 65535"),
        ("-H hosts --num_nodes 3", None, "lists only 2"),
        ("-H hosts --no_ssh", None, "needs --node_rank, from 0 to 1"),
        ("-H hosts -i third", None, "has only first, second"),
        ("-H hosts -e first:2", None, "slot 2 of first"),
        ("-H hosts -e first@second", None, "leaves no slot"),
        ("-H hosts -i first:a", None, "cannot read 'first:a'"),
        ("-H hosts", "first slots=1\nsecond 4", "line 2: expected `NAME slots=COUNT`"),
        ("-H hosts", "-V slots=1", "line 1: expected"),
        ("-H hosts", "first slots=1\nfirst slots=2", "first is listed twice"),
        ("-H hosts", "first slots=999999999", "at most 1024"),
        ("-H hosts", "# none", "lists no slots"),
        ("absent.py", None, "there is no file 'absent.py'"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(flags, hostfile, message, planned, folder, capsys):
    if hostfile is not None:
        (folder / "hosts").write_text(hostfile)
    assert planned(flags, gpus=2) == 2
    assert message in capsys.readouterr().err
