"""The `confine` guard: the kernel refuses every write outside the scratch folder.

On Linux, Landlock refuses the writes, and a seccomp filter covers what Landlock does not: modes,
owners, times and connections. On macOS a Seatbelt profile does it all.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import socket
import struct
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

from mlbench.launch.linux import call

_NO_NEW_PRIVILEGES = 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE, _REMOVE_FILE, _MAKE_FILE, _MOVE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = (1 << 13) - (1 << 4)  # of every kind of entry

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK, _ERROR = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_QUESTION = struct.Struct("QIIiIQ6Q")
_HARMLESS_SOCKETS = (b"nvidia", b"/sss/", b"/nscd/")  # the driver's, and those that name users


class _Calls(NamedTuple):
    """The numbers of one architecture, from the kernel's unistd.h and audit.h."""

    architecture: int
    seccomp: int
    connect: int
    truncate: int
    attribute_setters: tuple[int, ...]  # chmod, chown, utime and xattr, in all their forms


_CALLS = {
    "x86_64": _Calls(
        0xC000003E,
        317,
        42,
        76,
        (*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280, 452, 463, 466),
    ),
    "aarch64": _Calls(
        0xC00000B7, 277, 203, 45, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88, 452, 463, 466)
    ),
}


def enter(shared: Path, network: bool) -> None:
    """Confine this process and all that it starts. It must live on, to judge their connections."""
    if platform.machine() not in _CALLS:
        raise OSError(f"it is not written for {platform.machine()}")
    if Path.cwd().is_relative_to("/dev/shm"):
        raise OSError("the working folder is in /dev/shm, which loaders must write to")
    try:
        version = call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        raise OSError("this kernel has no Landlock, or a container hides it") from None
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _refuse_writes(shared, version)
    calls = _CALLS[platform.machine()]
    # They report success and do nothing, since copying a file sets them and must not fail.
    verdicts = dict.fromkeys(calls.attribute_setters, _ERROR)
    if version < 3:
        verdicts[calls.truncate] = _ERROR | errno.EACCES
    if network:
        _filter(calls, verdicts, 0)
    else:
        listener = _filter(calls, verdicts | {calls.connect: _ASK}, _NEW_LISTENER)
        threading.Thread(target=_judge_connections, args=(listener, shared), daemon=True).start()


def seatbelt_prefix(shared: Path, log: str, network: bool) -> list[str]:
    """The words that confine a command on macOS, where the last rule that matches decides."""
    rules = [
        "(version 1) (allow default) (deny file-write*)",
        '(allow file-write* (subpath (param "SHARED")) (literal (param "LOG")) (subpath "/dev"))',
        r'(allow file-write* (regex #"^/private/var/folders/[^/]+/[^/]+/C/"))',  # Metal's shaders
    ]
    if not network:
        rules += [
            "(deny network-outbound)",
            '(allow network-outbound (remote ip "localhost:*") (subpath (param "SHARED")))',
        ]
    parameters = ["-D", f"SHARED={shared}", "-D", f"LOG={os.path.realpath(log)}"]
    return ["/usr/bin/sandbox-exec", *parameters, "-p", "\n".join(rules)]


def _refuse_writes(shared: Path, version: int) -> None:
    writing = _WRITE | (_TRUNCATE if version >= 3 else 0)
    everything = writing | _MAKE_AND_REMOVE | (_MOVE if version >= 2 else 0)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    allowed = {
        str(shared): everything,
        "/dev": writing,
        "/dev/shm": writing | _MAKE_FILE | _REMOVE_FILE,
        "/dev/stdout": writing,  # the log
        "/proc": writing,
    }
    for path, rights in allowed.items():
        with contextlib.suppress(OSError):  # it is absent, or a pipe, which needs no rule
            rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
            call("syscall", _ADD_RULE, ruleset, 1, rule, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)


def _filter(calls: _Calls, verdicts: dict[int, int], flags: int) -> int:
    program = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 1, 0, calls.architecture),
        (_RETURN, 0, 0, _ERROR | errno.ENOSYS),
        (_LOAD, 0, 0, 0),
    ]
    for number, verdict in verdicts.items():
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, verdict)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return call("syscall", calls.seccomp, _SET_FILTER, flags, header)


def _judge_connections(listener: int, shared: Path) -> None:
    while True:
        with contextlib.suppress(OSError):  # the caller has gone, or will ask again
            question = bytearray(_QUESTION.size)
            fcntl.ioctl(listener, _RECEIVE, question)
            key, pid, *_, pointer, size, _, _, _ = _QUESTION.unpack(question)
            try:
                with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                    refusal = _refusal(os.pread(memory.fileno(), size & 0xFF, pointer), shared)
            except (OSError, ValueError):
                refusal = errno.ENETUNREACH
            answer = struct.pack("QqiI", key, 0, -refusal, 0 if refusal else _CONTINUE)
            fcntl.ioctl(listener, _SEND, answer)


def _refusal(address: bytes, shared: Path) -> int:
    """The error for a connection that leaves the command's own processes, or else 0."""
    family = int.from_bytes(address[:2], "little")
    if family == socket.AF_UNIX:
        path = address[2:]
        is_own = path.startswith((b"\0", b"/proc/self/fd/", os.fsencode(shared)))
        return 0 if is_own or any(w in path for w in _HARMLESS_SOCKETS) else errno.ECONNREFUSED
    if family not in (socket.AF_INET, socket.AF_INET6):
        return 0
    host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
    with socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((host, 0))  # it fails for an address of another machine
    return 0 if int.from_bytes(address[2:4], "big") in _own_ports() else errno.ECONNREFUSED


def _own_ports() -> set[int]:
    ports = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            ports |= {connection.laddr.port for connection in listening}
    return ports
