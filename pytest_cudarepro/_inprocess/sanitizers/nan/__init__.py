"""`nan`: the op that has made a NaN or an Inf, once that reaches a parameter or a Python number.

Making one is no finding, since masks and loss scalers do so on purpose. `origins.py` remembers
where each has come from, and `_findings/not_finite.py` follows that across ranks.
"""
