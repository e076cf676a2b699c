"""What a rank runs: the tests of a pytest session, or the work of another harness."""
