"""A network that has only loopback, for whatever starts Ray: Ray asks cloud metadata addresses where it is running.

A network namespace belongs to a thread, and to the threads and processes that it goes on to start. So a test enters
`offline()`, starts Ray in a child process, and talks to it as usual. `python -m tests.sdk.cluster.offline COMMAND...`
runs a command the same way.
"""

import contextlib
import ctypes
import fcntl
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
THIS_THREADS = Path("/proc/thread-self/ns/net")


def until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


class Network:
    def __init__(self):
        self._name = THIS_THREADS.readlink()

    def processes(self):
        """The command line of each living process that was started in this network, by its id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/net").readlink() == self._name and int(folder.name) != os.getpid():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ").strip()
        return found

    def left_behind(self, patience=20):
        """Those processes, once they have all gone or `patience` seconds have passed."""
        deadline = time.monotonic() + patience
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return left


@contextlib.contextmanager
def offline():
    """Moves this thread to a new network, or skips the test. On leaving, ends the processes that were started in it."""
    if sys.platform != "linux":
        pytest.skip("Ray is only started in a network namespace, which needs Linux")
    libc = ctypes.CDLL(None, use_errno=True)
    # Ray's sockets are files in its folder, whose path must be short; there it also finds no other cluster to join.
    with THIS_THREADS.open() as outside, tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip(f"Ray is only started in a network namespace: {os.strerror(ctypes.get_errno())}")
        network = Network()
        assert not THIS_THREADS.samefile(f"/proc/self/fd/{outside.fileno()}"), "other people's processes are in it"
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RAY_TMPDIR", folder)
                patch.setenv("RAY_worker_niceness", "0")  # or tests that run beside this one would starve it
                patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would leave one in the user's home
                patch.setenv("HF_HUB_OFFLINE", "1")
                patch.delenv("RAY_ADDRESS", raising=False)
                for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                    patch.delenv(name)
                yield network
        finally:
            while left := network.processes():
                for pid in left:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            if libc.setns(outside.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot return to the first network")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with offline():
        sys.exit(subprocess.call(sys.argv[1:]))
