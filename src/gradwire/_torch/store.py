"""The wire protocol of `TCPStore`.

Its own client retries and logs until its timeout when the other end is some other program.
"""

import socket
import struct

_VALIDATE, _PING = 0, 13
_MAGIC = 0x3C85F7CE
_NONCE = b"wire"


def answers_as_store(connection: socket.socket) -> bool:
    """Whether a `TCPStore` is at the other end. Raises TimeoutError if that end is silent."""
    try:
        connection.sendall(struct.pack("=BIB", _VALIDATE, _MAGIC, _PING) + _NONCE)
        with connection.makefile("rb") as replies:
            return replies.read(len(_NONCE)) == _NONCE
    except ConnectionError:
        return False
