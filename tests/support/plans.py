"""Plans from markers that are written as in a test."""

from pytest_cudarepro._plan.markers import Mark
from pytest_cudarepro._plan.plan import make_plan


def plan_of(*marks, fixtures=(), **options):
    read = {}
    for mark in reversed(marks):  # as with decorators, the last is the closest
        name = mark.partition("(")[0]
        arguments = eval(mark, {name: lambda *args, **kwargs: (args, kwargs)})
        read.setdefault(name, []).append(Mark(name, *arguments))
    return make_plan(read, fixtures, **options)
