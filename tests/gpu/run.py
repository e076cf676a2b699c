"""Run all that needs a GPU, for nine minutes at most, and record it.

The most telling tests come first. A later call goes on from the record, and runs again what has
failed. The plugin need not be installed. Any other option, written as one word, goes to pytest.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import wheels


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("paths", nargs="*", help="the tests to run instead, within the checkout")
    parser.add_argument(
        "--records", type=Path, default=wheels.ROOT / "repros/records", metavar="DIR"
    )
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, metavar="DIR")
    parser.add_argument(
        "--stop-after",
        type=float,
        default=420,
        metavar="SECONDS",
        help="start no later test; the call ends within two more minutes",
    )
    options, for_pytest = parser.parse_known_args()
    options.for_pytest = [*(options.paths or ["tests/gpu", "repros", "-mgpu"]), *for_pytest]
    return options


def main() -> str | None:
    options = parse_options()
    last_start = time.time() + options.stop_after
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        try:
            wheels.provide(options.wheels.resolve(), site)
        except wheels.MissingPackage as error:
            return str(error)
        paths = [str(site), str(wheels.ROOT), str(Path(__file__).resolve().parent)]
        sys.path[:0] = paths
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))

        # These need the packages that have just been provided.
        from call import Call

        from pytest_cudarepro._util.errors import BadInput

        try:
            call = Call(options.records.resolve(), Path(scratch), last_start)
        except (BadInput, OSError) as error:
            return str(error)
        return call.run(options.for_pytest)


if __name__ == "__main__":
    sys.exit(main())
