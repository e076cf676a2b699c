"""What each program prints when something goes wrong.

A new message is one `Message` in the table of the program that prints it, with a line that it must
match. `row.py` says how to write one.
"""
