"""A second module of the project of `faulty_programs.py`."""

import time


def load_batch(*, is_stuck=False, is_missing=False):
    if is_stuck:
        time.sleep(600)  # sleeps_in_a_module_of_the_project
    if is_missing:
        open("/no/such/batch").close()  # raises_in_a_module_of_the_project
