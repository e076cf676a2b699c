"""One test over several hosts. This code runs in the pytest processes that torchrun has started.

The first of them leads: it drives every rank and makes the reports. The others follow: they start
their host's ranks and pass on what these say.
"""
