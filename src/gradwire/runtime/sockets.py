"""Connects every rank to every other, for the heartbeat."""

import contextlib
import hmac
import os
import socket
import struct
import sys
import time
from collections.abc import Mapping

from gradwire.errors import RankError, name_ranks

_SIOCGIFADDR = 0x8915
_HINT = "Set GLOO_SOCKET_IFNAME on each host to an interface that the others can reach."


def listen(one_host: bool, backlog: int) -> socket.socket:
    """A server on the address that gloo would pick, or on loopback if that is enough."""
    for family, address in [] if one_host else _addresses():
        with contextlib.suppress(OSError):
            return socket.create_server(address, family=family, backlog=backlog)
    return socket.create_server(("127.0.0.1", 0), backlog=backlog)


def _addresses() -> list[tuple[socket.AddressFamily, tuple]]:
    found: list[tuple[socket.AddressFamily, tuple]] = []
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if interface and sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError), socket.socket() as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            found.append((socket.AF_INET, (socket.inet_ntoa(reply[20:24]), 0)))
    with contextlib.suppress(OSError):
        named = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
        found += [(family, address) for family, _, _, _, address in named]
    return found


def connect_all(
    rank: int,
    server: socket.socket,
    addresses: Mapping[int, tuple[str, int]],
    secret: bytes,
    timeout: float,
) -> dict[int, socket.socket]:
    """Dials the lower ranks and accepts the higher ones. A caller without `secret` is dropped."""
    peers = {}
    for peer, address in addresses.items():
        if peer < rank:
            try:
                peers[peer] = socket.create_connection(address, timeout)
                peers[peer].sendall(secret + struct.pack("!I", rank))
            except OSError as error:
                raise RankError(
                    f"rank {rank} cannot reach rank {peer} at {address[0]} in set-up: {error}. "
                    + _HINT
                ) from error
    deadline = time.monotonic() + timeout
    while missing := addresses.keys() - peers.keys() - {rank}:
        if (left := deadline - time.monotonic()) <= 0:
            raise RankError(f"{name_ranks(missing)} did not reach rank {rank} in set-up. {_HINT}")
        server.settimeout(left)
        with contextlib.suppress(OSError):
            caller, _ = server.accept()
            caller.settimeout(min(left, 10))
            hello = _receive(caller, len(secret) + 4)
            if hmac.compare_digest(hello[:-4], secret):
                peers[struct.unpack("!I", hello[-4:])[0]] = caller
            else:
                caller.close()
    for connection in peers.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
    return peers


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data
