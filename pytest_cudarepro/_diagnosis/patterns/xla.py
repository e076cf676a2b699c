"""XLA and JAX: the meetings of their threads, and the service that joins their processes.

The messages are those of jaxlib 0.10 and of XLA's earlier sources. `libraries.py` has XLA's
allocator.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.HANG,
        Message(
            r"thread has been waiting for .{1,600} may be stuck",
            example="This thread has been waiting for `a call` for 20 seconds and may be stuck.",
        ),
        source=Source.WAITING,
    ),
    *rows(
        None,
        Message(
            r"thread is unstuck",
            example="Thread is unstuck! Warning above was a false-positive.",
        ),
        source=Source.RECOVERY,
    ),
    *rows(
        Kind.COLLECTIVE_TIMEOUT,
        Message(
            r"termination timeout (?:for .{1,600} )?of \d+ seconds exceeded",
            example="Termination timeout for `all reduce` of 40 seconds exceeded. Exiting",
        ),
    ),
    *rows(
        Kind.RENDEZVOUS_ERROR,
        Message(
            r"getkeyvalue\(\) timed out",
            example="GetKeyValue() timed out with key: cuda:local_topology/3 and duration: 2m",
        ),
        Message(
            r"barrier timed out\. (?:barrier_)?id",
            example="DEADLINE_EXCEEDED: Barrier timed out. Id: PjRT_Client_Connect.",
        ),
        Message(
            r"deadline_exceeded.{0,400}(?:registertask|tried to connect|coordination service)",
            example="DEADLINE_EXCEEDED: /tensorflow.CoordinationService/RegisterTask",
        ),
        source=Source.WAITING,
    ),
    *rows(
        Kind.PEER_LOST,
        Message(
            r"terminating process because the (?:jax distributed|coordinator)",
            example="Terminating process because the JAX distributed service detected fatal errors",
        ),
        Message(
            r"heartbeat timeout\. this indicates that the remote task",
            example="task:2 heartbeat timeout. This indicates that the remote task has failed",
        ),
        Message(
            r"failed to send rpc to coordination service",
            example="Failed to send RPC to coordination service.",
        ),
    ),
    *notices(
        Message(
            r"polled an error from coordination service",
            example="Polled an error from coordination service",
        ),
        Message(r"shutdown barrier .{0,40}has failed", example="Shutdown barrier has failed."),
    ),
]
