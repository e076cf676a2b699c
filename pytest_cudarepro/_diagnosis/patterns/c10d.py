"""torch.distributed: its watchdog, its heartbeat monitor, its store and gloo."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.COLLECTIVE_TIMEOUT,
        r"(?:ranks? (?P<absent>[\d, ]{1,400}) )?failed to pass monitoredbarrier",
        r"watchdog caught collective operation timeout",
        r"timed out waiting \d{1,12}ms for",
        r"wait timeout after \d",
        r"error: wait timeout",
        r"successfully reached monitoredbarrier, but",
        r"timed out in monitoredbarrier",
        r"(?:error: |what\(\): )socket timeout",
        r"timed out initializing process group in store based barrier",
        r"ran for \d+ milliseconds before timing out",
    ),
    *rows(
        Kind.COLLECTIVE_TIMEOUT,
        r"received a (?:global )?(?:dump signal|timeout)",
        r"observed flight recorder dump signal",
        r"timeout at nccl work: \d",
        r"some nccl operations have failed or timed out",
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.PEER_LOST,
        r"connection closed by (?:remote )?peer",
        r"(?:read error|gloo|nccl|socket|distnetworkerror|tcpstore).{0,300}connection reset by",
        r"(?:gloo|distnetworkerror).{0,300}broken pipe",
        r"failed to recv, got 0 bytes",
        r"(?:recvvalue|recvvector|recvvaluewithtimeout|sendbytes) failed on ",
        r"failed to send, sent 0 bytes",
    ),
    *rows(
        Kind.PEER_LOST,
        r'failed to check the "should dump" flag',
        r"rendezvousclosederror",
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.HANG,
        r"heartbeat monitor timed out",
        r"watchdog got stuck for",
        r"detected no heartbeat of its watchdog",
        r"due to processgroupnccl watchdog hang",
    ),
    *rows(
        Kind.RENDEZVOUS_ERROR,
        r"error: the server socket has failed to (?:listen|bind)",
        r"(?:runtime|distnetwork)error: address already in use",
    ),
    # torchrun's agents log this too, and go on, when another one on their host has the port.
    *rows(
        Kind.RENDEZVOUS_ERROR,
        r"server socket has failed to listen on any local",
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.RENDEZVOUS_ERROR,
        r"client socket has timed out after",
        r"timed out after \d{1,12} seconds waiting for clients",
        r"client socket has failed to connect to any network address",
        r"tcp client failed to connect/validate to host .{1,200} - timed out",
        r"connect\(\) timed out",
        r"rendezvoustimeouterror(?::|$)",
        r"connection to the c10d store has failed",
        source=Source.WAITING,
    ),
    *rows(
        Kind.EXCEPTION, r"mismatch between collectives on ranks(?:\. rank (?P<rank>\d{1,6}) is)?"
    ),
    *notices(
        r"has failed to (?:send a keep-alive heartbeat to|shutdown) the rendezvous",
        r"error waiting on exit barrier",
        r"terminating the process after attempting to dump",
    ),
    *harmless(r"failed to connect/validate to host .{1,200} - retrying", r"so ignoring the error"),
]
