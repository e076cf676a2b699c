"""A server without torch, which prints its port, and fails in the way that a request asks for."""

import ctypes
import http.server
import os
import sys
import time


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hang":
            time.sleep(1000)  # server_hangs
        if self.path == "/segfault":
            ctypes.string_at(0)  # server_segfaults
        print("RuntimeError: CUDA error: an illegal memory access was encountered", file=sys.stderr)
        os._exit(1)


if "--fail-to-start" in sys.argv:
    raise LookupError("no such model")  # job_raises, started_server_fails_unnoticed
if "--hang-at-start" in sys.argv:
    time.sleep(1000)  # job_never_makes_a_group
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
