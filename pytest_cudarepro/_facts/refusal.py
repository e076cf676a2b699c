"""The outcome of a call that has been turned down, and so was neither right nor wrong."""

import unittest


class Refusal(unittest.SkipTest):
    """It skips a test. In a sweep it sets the example aside, and the sweep goes on."""
