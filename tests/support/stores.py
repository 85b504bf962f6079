"""Stand-ins for machines that share no folder, and for an object store."""

import contextlib
import os
from pathlib import Path

import fsspec
import pytest
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

LOCAL = Path("/proc/self/cwd")  # one absolute path, which leads each process to a folder of its own
needs_proc = pytest.mark.skipif(not LOCAL.exists(), reason="needs /proc")


@contextlib.contextmanager
def on_machines(root, machines):
    """Rank r is on machine `machines[r]`, whose `LOCAL` is that subfolder of `root`."""
    (folder := root / machines[dist.get_rank()]).mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        yield


class Bucket(LocalFileSystem):
    """Serves bucket:///PATH from PATH, which nothing but fsspec can open under that name."""

    protocol = "bucket"

    def __init__(self, **options):
        super().__init__(**options | {"auto_mkdir": True})

    @classmethod
    def _strip_protocol(cls, path):
        return os.fspath(path).removeprefix("bucket://")


def url_of(folder):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return f"bucket://{folder}"
