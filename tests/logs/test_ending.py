"""An exception that ends a log."""

import pytest
from logs import read, traceback

TOP, INNER = ("/app/fit.py", 31, "<module>"), ("/app/data.py", 8, "load")
SUMMARY = "wandb: Run summary:\nwandb:   loss 0.3\n" + "wandb: Synced a file\n" * 200
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
ENDINGS = {
    "one process": (traceback("OSError: full", TOP, INNER), "OSError: full"),
    "before a tracker's summary": (traceback("OSError: full", TOP, INNER) + SUMMARY, "OSError: full"),
    "a pasted part": (traceback("KeyError: 'lr'", INNER) + "```\nWhat is wrong?\n", "KeyError: 'lr'"),
    "a class in lower case": (traceback("struct.error: bad format", TOP, INNER), "struct.error: bad format"),
    "Hydra": (
        "Error executing job with overrides: []\n" + traceback("TypeError: no", INNER) + SUMMARY, "TypeError: no",
    ),
    "the last of a chain": (
        traceback("KeyError: 1", ("/app/cache.py", 2, "get")) + CHAINED + traceback("ValueError: odd", TOP, INNER) + SUMMARY,
        "ValueError: odd",
    ),
    "after one that was handled": (
        traceback("OSError: later", ("/app/net.py", 2, "get")) + "step 1\n" + traceback("ValueError: odd", INNER),
        "ValueError: odd",
    ),
    "in a container": (traceback("OSError: full", TOP, INNER, prefix="trainer-1  | "), "OSError: full"),
}  # fmt: skip


@pytest.mark.parametrize("case", ENDINGS)
def test_it_is_the_cause(case):
    log, message = ENDINGS[case]
    found = read(log)
    assert (found.kind.value, found.rank) == ("exception", None)
    assert (found.message, found.location) == (message, "data.py:8")


@pytest.mark.parametrize(
    "log",
    [
        traceback("OSError: no network", INNER) + "step 1 loss 2\n",
        traceback("OSError: no network", INNER) + "a layer was loaded\n" * 50,
        traceback("OSError: no network", TOP) + "".join(f"step {n}\n" for n in range(50)),
        "Exception ignored in: <function __del__>\n" + traceback("OSError: busy", INNER),
        "ValueError: a sample was skipped\n" + "a layer was loaded\n" * 10,
        traceback("ValueError: too long", INNER)
        + '"POST /v1/completions HTTP/1.1" 400 Bad Request',
        traceback("ValueError: too long", INNER) + "Shutting down FastAPI HTTP server.",
        traceback("OSError: no network", INNER) + "Training completed successfully",
        "MeanAbsoluteError: 0.031\nDone.",
    ],
    ids=range(9),
)
def test_one_after_which_the_job_goes_on_is_not(log):
    assert read(log) is None


def test_ctrl_c_stops_a_job_at_its_line():
    found = read(traceback("KeyboardInterrupt", TOP, INNER))
    assert (found.kind.value, found.signal, found.location) == ("stopped", "SIGINT", "data.py:8")


def test_an_engines_failure_has_the_line_that_started_it():
    in_vllm = ("/v/lib/python3.12/site-packages/vllm/v1/engine/core.py", 9, "run")
    engine = traceback(
        "torch.OutOfMemoryError: CUDA out of memory.", in_vllm, prefix="(EngineCore pid=7) "
    )
    parent = "RuntimeError: Engine core initialization failed. See root cause above."
    found = read(engine + traceback(parent, TOP, in_vllm))
    assert (found.kind.value, found.location) == ("out-of-memory", "fit.py:31")
