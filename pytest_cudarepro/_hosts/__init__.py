"""One test over several hosts. This code runs in the pytest processes that torchrun has started.

Each of them is a member. Member 0 leads: it drives every rank and makes the reports. The others
follow: they start their host's ranks and pass on what these say.
"""
