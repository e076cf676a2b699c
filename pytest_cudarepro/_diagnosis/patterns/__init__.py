"""What each program prints when something goes wrong. A new wording is one row of a table."""
