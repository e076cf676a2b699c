"""A harness with the names and signatures of torchrec's, whose package needs native libraries.

It starts no process itself, so only a test that has been adopted can pass.
"""

import unittest


class MultiProcessTestBase(unittest.TestCase):
    def _run_multi_process_test(self, *, callable, world_size=2, **kwargs):
        self.skipTest("left to its own harness")

    def _run_multi_process_test_per_rank(self, *, callable, world_size, kwargs_per_rank):
        self.skipTest("left to its own harness")
