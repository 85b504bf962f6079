"""What differs on a real cluster: Slurm, names that resolve to loopback, `device_id`, and NFS's cache."""

import os
import socket
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.harness import compare, started
from tests.support.ranks import DEVICE
from zero_core import ZeroError, sharded_init
from zero_core._comm import interface, launch
from zero_core._comm.diagnosis import Diagnosis

SRUN = {"PROCID": "9", "LOCALID": "1", "NODEID": "2", "NTASKS": "11", "JOB_ID": "7", "STEP_ID": "0"}
SRUN |= {"STEP_NUM_TASKS": "11", "STEP_NODELIST": "gpu[03-04],other", "STEP_TASKS_PER_NODE": "4(x2),3"}


def variables_from(slurm):
    with mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in slurm.items()}, clear=True):
        launch.take_rank_from_slurm()
        return {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}


def test_srun_needs_no_launcher_and_a_batch_script_alone_is_one_process():
    found = variables_from(SRUN)
    assert found.pop("MASTER_PORT") != variables_from(SRUN | {"STEP_ID": "1"})["MASTER_PORT"]
    assert found == {
        "RANK": "9",
        "WORLD_SIZE": "11",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "3",
        "MASTER_ADDR": "gpu03",
    }
    assert variables_from({"PROCID": "0", "NTASKS": "11"}) == {}


@pytest.fixture
def interface_with(monkeypatch):
    """On a made-up machine, whose name resolves to loopback. No real socket is opened."""
    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.0.2.5", "ib0": "198.51.100.5"}
    hosts = {"here": "127.0.1.1", "well-named": "192.0.2.5", "master": "198.51.100.1", "localhost": "127.0.0.1"}

    def resolve(host, port, type):
        if host not in hosts:
            raise socket.gaierror
        return [(socket.AF_INET, type, 0, "", (hosts[host], port))]

    probe = mock.MagicMock()
    probe.return_value.__enter__.return_value.getsockname.return_value = (cards["ib0"], 1)
    addresses = {name: [types.SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in cards.items()}
    monkeypatch.setattr(interface.psutil, "net_if_addrs", lambda: addresses)

    def chosen(name="here", **variables):
        sockets = mock.patch.multiple(socket, gethostname=lambda: name, getaddrinfo=resolve, socket=probe)
        variables = {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "master"} | variables
        with sockets, mock.patch.dict(os.environ, variables, clear=True):
            with interface.reachable(4):
                inside = os.environ.get("GLOO_SOCKET_IFNAME")
            assert dict(os.environ) == variables
        return inside

    return chosen


def test_gloo_follows_nccl_or_the_route_to_the_master_where_its_own_choice_would_fail(interface_with):
    assert interface_with() == interface_with("unknown") == "ib0"
    for setting in ("eth", "=eth0", "^docker,ib", "^=docker0"):
        assert interface_with(NCCL_SOCKET_IFNAME=setting) == "eth0"
    assert interface_with(GLOO_SOCKET_IFNAME="mine") == "mine"
    assert interface_with("well-named") is interface_with(LOCAL_WORLD_SIZE="4") is None
    assert interface_with(MASTER_ADDR="localhost") is None


def test_where_it_cannot_connect_the_error_names_the_variable_and_no_rank(interface_with):
    with pytest.raises(ZeroError, match="Set GLOO_SOCKET_IFNAME"):
        interface_with(MASTER_ADDR="here")
    with mock.patch("time.sleep"):
        error = Diagnosis(None, 0, 2).lost_peer(RuntimeError("Gloo connectFullMesh failed with: timed out"), 1)
    assert "Set GLOO_SOCKET_IFNAME" in str(error) and "gone" not in str(error)


@pytest.mark.ranks(3, fresh=True)
@pytest.mark.skipif(DEVICE != "cpu", reason="three ranks")
def test_groups_are_not_split_off_a_default_group_that_has_a_device_id():
    """To split is a collective of all ranks, and rank 2 is not there. Torch refuses to split for this device."""
    pair = dist.new_group([0, 1])
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    if dist.get_rank() < 2:
        run, model, optimizer = started(3, process_group=pair)
        run.loss(model).backward()
        optimizer.step()
        assert optimizer.state[model.head.weight]["step"] == 1
    assert dist.group.WORLD.bound_device_id == torch.device("cpu", 0)


@pytest.mark.ranks(2)
def test_a_machine_that_has_looked_for_the_folder_in_vain_finds_it_after_the_save(tmp_path):
    """Like an NFS client, rank 1 remembers a missing name until the folder above it is opened."""
    missing, stock_stat, stock_open = set(), os.stat, os.open

    def refuse_if_remembered(path):
        if not missing.isdisjoint((Path(path), *Path(path).parents)):
            raise FileNotFoundError(path)

    def stat(path, **options):
        if not isinstance(path, int):
            refuse_if_remembered(path)
        return stock_stat(path, **options)

    def open_(path, *args, **options):
        refuse_if_remembered(path)
        missing.difference_update([each for each in missing if each.parent == Path(path)])
        return stock_open(path, *args, **options)

    def program(run):
        model, optimizer = run.start()
        run.train(model, optimizer, 1)
        folder = tmp_path / "run" / "last"
        with mock.patch.multiple(os, stat=stat, open=open_):
            for engine in run.engines.values():
                missing.update([folder, folder.parent] if run.rank else [])
                engine.save(folder)
                assert folder.is_dir()
                missing.update([folder] if run.rank else [])
                engine.load(folder)
        run.train(model, optimizer, 1)

    compare(program, 2)


def test_under_srun_a_model_is_built_on_the_tasks_own_gpu():
    cuda = mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 4, set_device=mock.DEFAULT)
    variables = mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in SRUN.items()}, clear=True)
    connecting = mock.patch.multiple(
        dist, is_initialized=lambda: False, init_process_group=mock.Mock(side_effect=OSError)
    )
    with cuda as mocks, variables, connecting, pytest.raises(OSError), sharded_init():
        pass
    mocks["set_device"].assert_called_once_with(1)


@pytest.mark.ranks(1, fresh=True)
def test_the_device_id_of_the_default_group_becomes_the_current_gpu():
    dist.group.WORLD.bound_device_id = torch.device("cuda", 3)
    with mock.patch.object(torch.cuda, "set_device") as set_device:
        launch.choose_gpu()
    set_device.assert_called_once_with(torch.device("cuda", 3))
