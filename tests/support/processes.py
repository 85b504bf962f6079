"""Starts scripts through the real launchers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zero_kernels
from tests.support.ranks import DEVICE, free_port

ROOT, KERNEL = Path(__file__).parents[2], zero_kernels.describe(torch.device("cpu"))


def start(*command, cwd=ROOT):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(["timeout", "-k", "10", "200", *map(str, command)], cwd=cwd, env=environment, **pipes)


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output[-6000:]
    return output


def launch(launcher, *arguments, **options):
    return finish(start(launcher, "launch", "--main_process_port", free_port(), *arguments, **options))


starts_ranks = pytest.mark.skipif(DEVICE != "cpu", reason="starts CPU ranks")
