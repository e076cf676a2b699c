"""What other tools print of a job that stands still: stacks, and reports on its collectives.

Such a report has many lines, and shows where ranks are and not what has gone wrong. So it is the
cause only where no error is, and otherwise says for whom the ranks have waited.
"""
