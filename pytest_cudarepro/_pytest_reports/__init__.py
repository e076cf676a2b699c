"""From the result of a test to pytest's reports, the closing table and a run record."""
