"""`cudarepro export`: one test as a script that needs only torch."""
