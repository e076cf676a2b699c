"""`cudarepro bisect`: run the search that was asked for to its end, and print the answer."""

from __future__ import annotations

from argparse import Namespace

from pytest_cudarepro._bisect.release_search import ReleaseSearch
from pytest_cudarepro._bisect.search import Answer
from pytest_cudarepro._bisect.variable_search import VariableSearch
from pytest_cudarepro._plan.names import MAX_REPEATS
from pytest_cudarepro._util.console import print_json, print_lines, warn
from pytest_cudarepro._util.errors import BadInput


def run(options: Namespace) -> int:
    _check(options)
    search = _search(options)
    trials = search.trials
    try:
        answer = _answer(search)
    except KeyboardInterrupt:
        warn("interrupted; the same command goes on from the trials above")
        raise
    except BadInput:
        trials.forget()
        raise
    trials.forget()
    if options.json:
        counts = {"trials": trials.count, "confirmations": trials.confirmations}
        print_json(answer.fields | counts)
    else:
        print_lines(answer.lines)
    return 0


def _check(options: Namespace) -> None:
    if options.repeat is not None and not 1 <= options.repeat <= MAX_REPEATS:
        raise BadInput(
            f"--repeat {options.repeat}: expected a whole number from 1 to {MAX_REPEATS:,}"
        )
    if options.env and (options.first or options.last or options.installer):
        raise BadInput("--from, --to and --installer go with --package, and not with --env")
    if options.package is not None and not (options.first and options.last):
        raise BadInput("--package needs the two ends, as --from VERSION and --to VERSION")


def _search(options: Namespace) -> VariableSearch | ReleaseSearch:
    if options.env:
        return VariableSearch(nodeid=options.nodeid, repeat=options.repeat, path=options.env)
    return ReleaseSearch(
        nodeid=options.nodeid,
        repeat=options.repeat,
        package=options.package,
        first=options.first,
        last=options.last,
        installer=options.installer,
    )


def _answer(search: VariableSearch | ReleaseSearch) -> Answer:
    if search.trials.is_resumed:
        try:
            return search.answer()
        except BadInput:
            # The code under test may have changed since those trials.
            warn("the interrupted search's trials lead to no answer, so it starts again")
            search.trials.forget()
    return search.answer()
