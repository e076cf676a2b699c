"""Known bugs: verdicts, run records, and the tools around `repros/`."""
