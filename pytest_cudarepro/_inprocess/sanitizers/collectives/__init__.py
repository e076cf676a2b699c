"""`collectives`: fingerprints of what each collective is given and gives, and of replicas.

A rank only writes them down. `_findings/` compares those of all ranks.
"""
