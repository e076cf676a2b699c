"""Runs a command where there is no network but loopback, since Ray probes outside addresses.

It also gets its own namespace of processes, so all that it has started ends with it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def is_possible():
    return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def around(command):
    return [*UNSHARE, sys.executable, __file__, *map(str, command)]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    command = subprocess.Popen(sys.argv[1:])
    # As the namespace's first process, it inherits all orphans.
    while (ended := os.wait())[0] != command.pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))
