"""vLLM, SGLang, TensorRT-LLM and Ray, which run their workers themselves.

The messages are those of Ray 2.61, vLLM 0.11 and 0.36, and SGLang 0.5.5 and 1.0. Those of
TensorRT-LLM and of other releases come from public logs and copies of their sources.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.HANG,
        Message(
            r"hang detected on rank (?P<rank>\d{1,6})",
            example="Hang detected on rank 2 in PyExecutor.",
        ),
    ),
    *rows(
        Kind.HANG,
        # It fires in the ranks that wait too, and the first to do so ends them all.
        Message(
            r"watchdog timeout \((?:self\.)?watchdog_timeout=[\d.]+(?:, self\.soft=false)?\)",
            example="[2026-01-05 10:00:00 TP2] Watchdog timeout (self.watchdog_timeout=300)",
        ),
        Message(
            r"rpc call to \w+ timed out",
            example="TimeoutError: RPC call to execute_model timed out.",
        ),
        Message(
            r"engine iteration timed out",
            example="Engine iteration timed out. This should never happen!",
        ),
        Message(
            r"raychanneltimeouterror",
            example=(
                "ray.exceptions.RayChannelTimeoutError: System error:"
                " Timed out waiting for object available to read."
            ),
        ),
        Message(
            r"no heartbeat received from mqllmengine",
            example="TimeoutError('No heartbeat received from MQLLMEngine')",
        ),
        source=Source.WAITING,
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        Message(
            r"no available memory for the cache blocks",
            example="ValueError: No available memory for the cache blocks.",
        ),
        Message(
            r"larger than the (?:available|maximum number of tokens .{1,30}) kv cache",
            example="which is larger than the available KV cache memory (2.5 GiB).",
        ),
        Message(
            r"free memory on device .{1,60} on startup is less than",
            example="Free memory on device (9.1/79.2 GiB) on startup is less than desired",
        ),
        Message(
            r"not enough memory\. please try to increase --mem-fraction",
            example="Not enough memory. Please try to increase --mem-fraction-static.",
        ),
        Message(
            r"leave no gpu memory for the kv cache",
            example="Loaded weights leave no GPU memory for the KV cache",
        ),
    ),
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        Message(
            r"killed due to the node running low on memory",
            example="1 worker(s) were killed due to the node running low on memory.",
        ),
        Message(
            r"[1-9]\d* workers \(tasks / actors\) killed due to memory pressure",
            example=(
                "2 Workers (tasks / actors) killed due to memory "
                "pressure (OOM), 0 Workers crashed due to other reasons"
            ),
        ),
        Message(
            r"rayoutofmemoryerror: more than",
            example=(
                "ray._private.memory_monitor.RayOutOfMemoryError: More than"
                " 95% of the memory on node n0 is used (61.2 / 64.0 GB)."
            ),
        ),
    ),
    *rows(
        Kind.CRASH,
        Message(
            r"worker proc vllmworker-(?P<rank>\d{1,6}) died unexpectedly(?: \(exit code: -"
            r"(?P<signal>\d{1,2}))?",
            example=(
                "Worker proc VllmWorker-2 died unexpectedly"
                " (exit code: -11), shutting down executor."
            ),
        ),
        Message(
            r"worker \w+ pid \d+ died, exit code: (?:-(?P<signal>\d{1,2})|[1-9])",
            example="Worker VllmWorkerProcess pid 4168 died, exit code: -11",
        ),
        Message(
            r"rayworkerproc rank=(?P<rank>\d{1,6}) died unexpectedly",
            example="RayWorkerProc rank=2 died unexpectedly, shutting down executor.",
        ),
        Message(
            r"subprocess \w+ \(pid=\d+\) crashed with exit code (?:-(?P<signal>\d{1,2})|[1-9])",
            example="Subprocess scheduler_2 (pid=4168) crashed with exit code -11.",
        ),
        # SGLang names the first that it has asked, and not the first that has died.
        Message(
            r"scheduler (?:is dead|died during initialization)"
            r"(?: \(exit code: -(?P<signal>\d{1,2}))?",
            example="RuntimeError: Rank 0 scheduler died during initialization (exit code: -6).",
        ),
        Message(
            r"child process unexpectedly failed with",
            example="Child process unexpectedly failed with exitcode=256. pid=4168",
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.PEER_LOST,
        Message(
            r"(?:actor|worker) died unexpectedly (?:before finishing|while executing)",
            example="The actor died unexpectedly before finishing this task.",
        ),
        Message(
            r"actor is dead because its (?:worker process|node) has died",
            example="The actor is dead because its worker process has died.",
        ),
        Message(
            r"worker died or was killed while executing a task",
            example=(
                "A worker died or was killed while executing a task by an unexpected system error."
            ),
        ),
        Message(
            r"task's local raylet died",
            example="The task's local raylet died. Check raylet.out for more information.",
        ),
        Message(
            r"ray\.exceptions\.(?:actorunavailable|nodedied|ownerdied|objectlost)error",
            example="ray.exceptions.ActorUnavailableError: The actor 3f01000000 is unavailable",
        ),
        Message(
            r"enginedeaderror",
            example="vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
        ),
        Message(
            r"engine core proc \S+ died unexpectedly",
            example="Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.",
        ),
        Message(
            r"engine core exited unexpectedly",
            example="[shutdown] MPClient: engine core exited unexpectedly; starting cleanup",
        ),
        Message(
            r"engine core initialization failed\. see root cause above",
            example="RuntimeError: Engine core initialization failed. See root cause above.",
        ),
        Message(
            r"received sigquit from a child process",
            example="Received sigquit from a child process. It usually means the child failed.",
        ),
        source=Source.INDIRECT,
    ),
    *harmless(
        Message(
            r"\b0 workers \(tasks / actors\) killed due to memory pressure",
            example=(
                "0 Workers (tasks / actors) killed due to memory "
                "pressure (OOM), 1 Workers crashed due to other reasons"
            ),
        )
    ),
    *rows(
        None,
        Message(
            r"\[shutdown\] (?:api server: shutdown triggered|enginecore: trigger received)",
            example="[shutdown] API server: shutdown triggered",
        ),
        Message(r"shutting down fastapi http server", example="Shutting down FastAPI HTTP server."),
        Message(
            r"draining requests and shutting down",
            example="signum=None frame=None. Draining requests and shutting down...",
        ),
        source=Source.SHUTDOWN,
    ),
    # Ray's services end each other with SIGTERM at the end of every session.
    *harmless(
        Message(
            r"gcs_node_manager\.cc.{1,200}death reason = expected_termination",
            example=(
                "(gcs_server) gcs_node_manager.cc:734: , death reason ="
                " EXPECTED_TERMINATION, death message = received SIGTERM"
            ),
        ),
        Message(
            r"gcs_worker_manager\.cc.{1,600}the process receives a sigterm",
            example=(
                "(gcs_server) gcs_worker_manager.cc:70: Reporting worker"
                " exit, Exit code: 1. The process receives a SIGTERM."
            ),
        ),
        Message(
            r"gcs server received sigterm", example="GCS server received SIGTERM, shutting down..."
        ),
        Message(
            r"received sigterm\. existing local drain request",
            example="(raylet) main.cc:1174: received SIGTERM. Existing local drain request = None",
        ),
        Message(
            r'^reason_message: "received sigterm"', example='reason_message: "received SIGTERM"'
        ),
        Message(
            r"disconnectclient: sending sigterm",
            example="(raylet) node_manager.cc:124: DisconnectClient: sending SIGTERM to pgid=4168",
        ),
    ),
    *notices(
        Message(
            r"see (?:the )?stack trace \(?(?:above\)? )?for (?:the )?root cause",
            example="EngineCore encountered an issue. See stack trace (above) for the root cause.",
        ),
        Message(
            r"check the stack trace above for the root cause",
            example=(
                "RuntimeError: Worker failed with error 'too long', "
                "please check the stack trace above for the root cause"
            ),
        ),
        Message(
            r"workerproc initialization failed due to an exception",
            example=(
                "Exception: WorkerProc initialization failed "
                "due to an exception in a background process."
            ),
        ),
        Message(
            r"engine process failed to start",
            example=(
                "RuntimeError: Engine process failed to start. See stack trace for the root cause."
            ),
        ),
        Message(
            r"executor (?:failed\.|worker returned error)",
            example="RuntimeError: Executor worker returned error",
        ),
        Message(
            r"(?:actordied|rayactor|raytask|workercrashed)error",
            example=(
                "ray.exceptions.RayTaskError(ValueError): "
                "ray::Trainer.fit() (pid=4168, ip=192.0.2.1)"
            ),
        ),
        Message(
            r"worker unexpectedly exits with a connection error",
            example="Worker unexpectedly exits with a connection error code 2. End of file.",
        ),
        Message(
            r"sigquit received",
            example="SIGQUIT received. signum=None, frame=None. It usually means one child failed.",
        ),
    ),
]
