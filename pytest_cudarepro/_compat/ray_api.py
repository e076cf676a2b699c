"""All use of Ray's API, much of it private. Ray is no dependency, so each hook gets its module.

The hooks were tried with Ray 2.61.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

__tracebackhide__ = True

WORKER_MODULE = "ray._private.worker"
FUNCTIONS_MODULE = "ray._private.function_manager"
JOBS_MODULE = "ray.dashboard.modules.job.sdk"
STOP_JOB = (
    "import sys; from ray.job_submission import JobSubmissionClient;"
    " JobSubmissionClient(sys.argv[1]).stop_job(sys.argv[2])"
)
"""A program for the job's own Python, which takes the cluster's address and the job's id."""
ACTOR_GRACE_SECONDS = 30.0
"""Ray's default `actor_graceful_shutdown_timeout_ms`, after which it kills the actor."""

_SERVICE = re.compile(
    r"/ray/(?:dashboard|autoscaler|_private(?!/workers/))/\S+\.py$|^ray\.util\.client\.server$"
)

WithVariables = Callable[[Mapping[str, Any] | None], dict[str, Any] | None]
"""It gives a runtime environment with our variables in it, or `None` to leave that as it is."""


def is_a_service(command: Sequence[str]) -> bool:
    """Whether this Python command is one of the cluster's own, which runs no code of a job."""
    return any(_SERVICE.search(word) for word in command[1:3])


def on_connect(worker_module: Any, with_variables: WithVariables) -> None:
    """Give the runtime environment of a driver that joins a running cluster to `with_variables`.

    Ray's own hook for that has room for one function only, and is skipped under `uv run`.
    """
    connect = worker_module.connect

    @wraps(connect)
    def edit_and_connect(node: Any, *given: Any, **named: Any) -> Any:
        config = named.get("job_config")
        is_a_driver = named.get("mode") == worker_module.SCRIPT_MODE
        # The workers of a cluster that this process has started inherit its variables.
        if is_a_driver and config is not None and not getattr(node, "head", False):
            environment = with_variables(config.runtime_env)
            if environment is not None:
                config.set_runtime_env(environment)
        return connect(node, *given, **named)

    worker_module.connect = edit_and_connect


def on_submit(
    jobs_module: Any, with_variables: WithVariables, submitted: Callable[[str, str], object]
) -> None:
    """Edit the runtime environment of each submitted job, and tell its address and its id."""
    submit = jobs_module.JobSubmissionClient.submit_job

    @wraps(submit)
    def edit_and_submit(client: Any, *given: Any, **named: Any) -> Any:
        environment = with_variables(named.get("runtime_env"))
        if environment is not None:
            named["runtime_env"] = environment
        identity = submit(client, *given, **named)
        submitted(getattr(client, "_address", ""), identity)
        return identity

    jobs_module.JobSubmissionClient.submit_job = edit_and_submit


def on_actor(functions_module: Any, tell: Callable[[str], object]) -> None:
    """Call `tell` with the name of its class when this worker becomes an actor."""
    load = functions_module.FunctionActorManager.load_actor_class

    @wraps(load)
    def tell_and_load(manager: Any, job: Any, descriptor: Any, *given: Any, **named: Any) -> Any:
        tell(getattr(descriptor, "class_name", "actor"))
        return load(manager, job, descriptor, *given, **named)

    functions_module.FunctionActorManager.load_actor_class = tell_and_load
