"""The plugin's own sanitizers, as they run inside a process.

`running.py` starts the tools that `asked.py` finds in the process's folder. Each tool is a listener
of the watcher, and writes to the process's `ledger.py`. No tool sends anything to a peer or waits
for one. What needs several ranks is decided outside, by `_findings/`.
"""
