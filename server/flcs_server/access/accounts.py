"""Which account of this machine is at the other end of a loopback connection."""

import errno
import grp
import os
import pwd
import socket
import struct
import sys
from contextlib import suppress

Address = tuple[str, int]

_ADMINISTRATORS = ("sudo", "wheel", "admin")

# From sock_diag(7).
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _LISTENING = 4, 20, 1, 10
_QUESTION = struct.Struct("=IHH8x BB6x 4s16s16s4x q")  # nlmsghdr and inet_diag_req_v2
_ANSWER = struct.Struct("=4xH10x xB62x II")  # the type from nlmsghdr, and a socket's state, uid and inode


def is_trusted(peer: Address, own: Address) -> bool:
    """Whether the peer could read the data folder anyway: it is this account, root or an administrator.

    Only Linux can tell, so elsewhere every account is trusted.
    """
    if sys.platform != "linux":
        return True
    try:
        user = _owner(peer, own)
    except OSError as error:
        return error.errno in (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT)  # A sandbox only imitates Linux.
    return user is not None and (user in (0, os.geteuid()) or _administers(user))


def _owner(peer: Address, own: Address) -> int | None:
    """None if no process here holds the peer's socket. The kernel gives a closed one to root."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    ends = struct.pack("!HH", peer[1], own[1]), *(socket.inet_pton(family, end[0]) for end in (peer, own))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        header = _QUESTION.size, _BY_FAMILY, _REQUEST
        kernel.send(_QUESTION.pack(*header, family, socket.IPPROTO_TCP, *ends, -1))  # -1: any cookie
        kind, state, user, inode = _ANSWER.unpack_from(kernel.recv(8192).ljust(_ANSWER.size))
    return int(user) if kind == _BY_FAMILY and state != _LISTENING and inode else None


def _administers(user: int) -> bool:
    for name in _ADMINISTRATORS:
        with suppress(KeyError):
            account = pwd.getpwuid(user)
            if grp.getgrnam(name).gr_gid in os.getgrouplist(account.pw_name, account.pw_gid):
                return True
    return False
