"""The `job` fixture, which runs a reporter's command from inside a test's own process."""
