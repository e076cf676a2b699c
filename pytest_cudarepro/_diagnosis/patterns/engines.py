"""vLLM, SGLang, TensorRT-LLM and Ray, which run their workers themselves."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, notices, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.HANG,
        r"watchdog timeout \((?:self\.)?watchdog_timeout=[\d.]+(?:, self\.soft=false)?\)",
        r"hang detected on rank (?P<rank>\d{1,6})",
    ),
    *rows(
        Kind.HANG,
        r"rpc call to \w+ timed out",
        r"engine iteration timed out",
        r"raychanneltimeouterror",
        r"no heartbeat received from mqllmengine",
        source=Source.WAITING,
    ),
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        r"killed due to the node running low on memory",
        r"[1-9]\d* workers \(tasks / actors\) killed due to memory pressure",
        r"rayoutofmemoryerror: more than",
    ),
    *rows(
        Kind.CRASH,
        r"worker proc vllmworker-(?P<rank>\d{1,6}) died unexpectedly(?: \(exit code: -"
        r"(?P<signal>\d{1,2}))?",
        r"worker \w+ pid \d+ died, exit code: (?:-(?P<signal>\d{1,2})|[1-9])",
        # SGLang names the first that it has asked, and not the first that has died.
        r"scheduler (?:is dead|died during initialization)(?: \(exit code: -(?P<signal>\d{1,2}))?",
        r"child process unexpectedly failed with",
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.PEER_LOST,
        r"(?:actor|worker) died unexpectedly (?:before finishing|while executing)",
        r"actor is dead because its (?:worker process|node) has died",
        r"worker died or was killed while executing a task",
        r"task's local raylet died",
        r"ray\.exceptions\.(?:actorunavailable|nodedied|ownerdied|objectlost)error",
        r"enginedeaderror",
        r"engine core proc \S+ died unexpectedly",
        r"engine core initialization failed\. see root cause above",
        r"received sigquit from a child process",
        source=Source.INDIRECT,
    ),
    *harmless(r"\b0 workers \(tasks / actors\) killed due to memory pressure"),
    *notices(
        r"see (?:the )?root cause above",
        r"see (?:the )?stack trace \(?(?:above\)? )?for (?:the )?root cause",
        r"check the stack trace above for the root cause",
        r"workerproc initialization failed due to an exception",
        r"engine process failed to start",
        r"executor (?:failed\.|worker returned error)",
        r"(?:actordied|rayactor|raytask|workercrashed)error",
        r"worker unexpectedly exits with a connection error",
        r"sigquit received",
    ),
]
