"""torch.distributed: its watchdog, its heartbeat monitor, its store and gloo.

The messages are those of torch 2.14's libraries and Python code. A few are of older releases, and
come from public logs.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.COLLECTIVE_TIMEOUT,
        Message(
            r"(?:ranks? (?P<absent>[\d, ]{1,400}) )?failed to pass monitoredbarrier",
            example="RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 2000 ms",
        ),
        Message(
            r"watchdog caught collective operation timeout",
            example=(
                "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=47,"
                " OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000)"
            ),
        ),
        Message(
            r"timed out waiting \d{1,12}ms for",
            example=(
                "[unbound_buffer.cc:78] Timed out waiting 2000ms for recv operation to complete"
            ),
        ),
        Message(
            r"wait timeout after \d",
            example=(
                "torch.distributed.DistStoreError: wait timeout after 2000ms, keys: /default_pg/0"
            ),
        ),
        Message(r"error: wait timeout", example="RuntimeError: Wait timeout"),
        Message(
            r"successfully reached monitoredbarrier, but",
            example=(
                "Rank 1 successfully reached monitoredBarrier, but "
                "received errors while waiting for send/recv from rank 0."
            ),
        ),
        Message(
            r"timed out in monitoredbarrier",
            example="RuntimeError: Rank 0 timed out in monitoredBarrier after 2000 ms.",
        ),
        Message(r"(?:error: |what\(\): )socket timeout", example="RuntimeError: Socket Timeout"),
        Message(
            r"timed out initializing process group in store based barrier",
            example=(
                "Timed out initializing process group in store based "
                "barrier on rank 1, for key: store_based_barrier_key:1"
            ),
        ),
        Message(
            r"nccl timeout (?:in: |when waiting for nonblocking call)",
            example="torch.distributed.DistBackendError: NCCL timeout in: NCCLUtils.cpp:160",
        ),
        Message(
            r"timed out in blocking wait",
            example="Work WorkNCCL(SeqNum=9, OpType=BROADCAST) timed out in blocking wait.",
        ),
        # These are of the backend `nccl2`.
        Message(
            r"(?:nccl|collective) operation timed out",
            example="timeout - collective operation timed out",
        ),
        Message(
            r"timeout watchdog detected operation timeout",
            example="timeout - timeout watchdog detected operation timeout",
        ),
        Message(r"work timed out during finalize", example="Work timed out during finalize"),
        Message(
            r"runtimeerror: operation timed out after \d+ ?ms$",
            example="RuntimeError: Operation timed out after 2000 ms",
        ),
        Message(
            r"ran for \d+ milliseconds before timing out",
            example="Timeout(ms)=600000) ran for 600029 milliseconds before timing out.",
        ),
    ),
    *rows(
        Kind.COLLECTIVE_TIMEOUT,
        Message(
            r"received a (?:global )?(?:dump signal|timeout)",
            example="Received a dump signal due to a collective timeout from  rank 0",
        ),
        Message(
            r"observed flight recorder dump signal",
            example="Observed flight recorder dump signal from another rank via TCPStore.",
        ),
        Message(
            r"timeout at nccl work: \d",
            example=(
                "[PG 0 Rank 1] Timeout at NCCL work: 7, last "
                "enqueued NCCL work: 8, last completed NCCL work: 6."
            ),
        ),
        Message(
            r"some nccl operations have failed or timed out",
            example="Some NCCL operations have failed or timed out.",
        ),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.PEER_LOST,
        Message(
            r"a peer left the comparison",  # the plugin's own assert_same_as_one_process
            example="RuntimeError: a peer left the comparison: on rank 1, the function raised",
        ),
        Message(
            r"connection closed by (?:remote )?peer",
            example="[gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:5001",
        ),
        Message(
            r"(?:read error|gloo|nccl|socket|distnetworkerror|tcpstore).{0,300}connection reset by",
            example="[pair.cc:525] Read error [127.0.0.1]:5001: Connection reset by peer",
        ),
        Message(
            r"(?:gloo|distnetworkerror).{0,300}broken pipe",
            example="torch.distributed.DistNetworkError: Broken pipe",
        ),
        Message(
            r"failed to recv, got 0 bytes",
            example="Failed to recv, got 0 bytes. Connection was likely closed.",
        ),
        Message(
            r"(?:recvvalue|recvvector|recvvaluewithtimeout|sendbytes) failed on ",
            example=(
                "[c10d] recvValue failed on SocketImpl(fd=9, "
                "addr=[n1]:4100, remote=[n0]:29500): Connection timed out"
            ),
        ),
        Message(
            r"failed to send, sent 0 bytes",
            example="Failed to send, sent 0 bytes. Connection was likely closed.",
        ),
    ),
    *rows(
        Kind.PEER_LOST,
        Message(
            r'failed to check the "should dump" flag',
            example=(
                'Failed to check the "should dump" flag on TCPStore,'
                " (maybe TCPStore server has shut down too early)"
            ),
        ),
        Message(
            r"rendezvousclosederror",
            example="torch.distributed.elastic.rendezvous.api.RendezvousClosedError",
        ),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.HANG,
        Message(
            r"heartbeat monitor timed out",
            example=(
                "Heartbeat monitor timed out! Process will be terminated after dumping debug info."
            ),
        ),
        Message(
            r"watchdog got stuck for",
            example=(
                "ProcessGroupNCCL's watchdog got stuck for 480 seconds "
                "without making progress in monitoring enqueued collectives."
            ),
        ),
        Message(
            r"detected no heartbeat of its watchdog",
            example="First PG on this rank that detected no heartbeat of its watchdog.",
        ),
        Message(
            r"due to processgroupnccl watchdog hang",
            example=(
                "Terminating the process after attempting to dump "
                "debug info, due to ProcessGroupNCCL watchdog hang."
            ),
        ),
    ),
    *rows(
        Kind.RENDEZVOUS_ERROR,
        Message(
            r"error: the server socket has failed to (?:listen|bind)",
            example=(
                "torch.distributed.DistNetworkError: The "
                "server socket has failed to bind. port: 29500"
            ),
        ),
        Message(
            r"(?:runtime|distnetwork)error: address already in use",
            example="RuntimeError: Address already in use",
        ),
    ),
    # torchrun's agents log this too, and go on, when another one on their host has the port.
    *rows(
        Kind.RENDEZVOUS_ERROR,
        Message(
            r"server socket has failed to listen on any local",
            example="[c10d] The server socket has failed to listen on any local network address.",
        ),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.RENDEZVOUS_ERROR,
        Message(
            r"client socket has timed out after",
            example=(
                "The client socket has timed out after 900s while trying to connect to (n0, 29500)."
            ),
        ),
        Message(
            r"timed out after \d{1,12} seconds waiting for clients",
            example="Timed out after 601 seconds waiting for clients. 3/4 clients joined.",
        ),
        Message(
            r"client socket has failed to connect to any network address",
            example=(
                "The client socket has failed to connect to any network address of (n0, 29500)."
            ),
        ),
        Message(
            r"tcp client failed to connect/validate to host .{1,200} - timed out",
            example=(
                "[c10d] TCP client failed to connect/validate to "
                "host n0:29500 - timed out (try=1, timeout=60000ms)"
            ),
        ),
        Message(r"connect\(\) timed out", example="RuntimeError: connect() timed out."),
        Message(
            r"rendezvoustimeouterror(?::|$| \[repeated )",
            example="torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        ),
        Message(
            r"connection to the c10d store has failed",
            example="The connection to the C10d store has failed. See inner exception for details.",
        ),
        source=Source.WAITING,
    ),
    *rows(
        Kind.EXCEPTION,
        Message(
            r"mismatch between collectives on ranks(?:\. rank (?P<rank>\d{1,6}) is)?",
            example=(
                "Detected mismatch between collectives on ranks. Rank 1 is running "
                "collective: CollectiveFingerPrint(SequenceNumber=0, OpType=BARRIER)"
            ),
        ),
    ),
    *notices(
        Message(
            r"has failed to (?:send a keep-alive heartbeat to|shutdown) the rendezvous",
            example=(
                "The node 'n1_4162_0' has failed to shutdown the rendezvous"
                " 'none' due to an error of type RendezvousConnectionError."
            ),
        ),
        Message(
            r"error waiting on exit barrier",
            example="Error waiting on exit barrier. Elapsed: 300.1 seconds",
        ),
        Message(
            r"terminating the process after attempting to dump",
            example=(
                "Terminating the process after attempting to dump "
                "debug info, due to collective timeout or exception."
            ),
        ),
    ),
    *harmless(
        Message(
            r"failed to connect/validate to host .{1,200} - retrying",
            example=(
                "[c10d] TCP client failed to connect/validate to host "
                "n0:29500 - retrying (try=0, timeout=60000ms, delay=500ms)"
            ),
        ),
        Message(
            r"so ignoring the error",
            example=(
                "The server socket on 29500 has failed to bind. "
                "TORCHELASTIC_USE_AGENT_STORE is enabled so ignoring the error."
            ),
        ),
    ),
]
