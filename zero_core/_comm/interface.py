"""The network interface of our gloo groups.

Gloo listens on the address that the machine's name resolves to. On many machines that is a loopback address, or there
is none, and then no other machine can connect. A job that uses only NCCL never notices.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil

from .._base.errors import ZeroError

_VARIABLE = "GLOO_SOCKET_IFNAME"
ADVICE = f"Set {_VARIABLE} to the network interface that links the machines, as `ip address` lists it."


@contextlib.contextmanager
def reachable(world: int) -> Iterator[None]:
    """Gloo groups that are made in here can be reached from the other machines of a job with so many ranks."""
    is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", world)) >= world
    if is_one_machine or os.environ.get(_VARIABLE) or _address_of(socket.gethostname()):
        yield
        return
    master = os.environ.get("MASTER_ADDR", "")
    if (name := _as_for_nccl() or _towards(master)) is None:
        if master in ("localhost", "127.0.0.1", "::1"):  # Several launchers share this machine.
            yield
            return
        raise ZeroError(f"This machine's name gives no address at which the others could reach it. {ADVICE}")
    os.environ[_VARIABLE] = name
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def _address_of(host: str) -> tuple | None:
    """The first, which gloo would take, unless that is a loopback address."""
    try:
        family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        return None
    return None if ipaddress.ip_address(address[0]).is_loopback else (family, address)


def _interfaces() -> dict[str, list[str]]:
    """Those that have an address."""
    families = (socket.AF_INET, socket.AF_INET6)
    found = {name: [a.address for a in each if a.family in families] for name, each in psutil.net_if_addrs().items()}
    return {name: addresses for name, addresses in found.items() if addresses}


def _as_for_nccl() -> str | None:
    """Its variable lists prefixes. After "^" they are left out, and after "=" they are whole names."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    patterns = [pattern for pattern in listed.removeprefix("=").split(",") if pattern]
    for name in _interfaces() if patterns else ():
        matches = name in patterns if listed.startswith("=") else name.startswith(tuple(patterns))
        if matches != excludes and not (excludes and name == "lo"):
            return name
    return None


def _towards(host: str) -> str | None:
    """To connect a datagram socket sends nothing, and has the kernel choose the route."""
    if (target := _address_of(host)) is None:
        return None
    with contextlib.suppress(OSError), socket.socket(target[0], socket.SOCK_DGRAM) as probe:
        probe.connect(target[1])
        return next((name for name, addresses in _interfaces().items() if probe.getsockname()[0] in addresses), None)
    return None
