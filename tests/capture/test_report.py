from captures import made_up, triage


def test_a_stack_is_printed_in_the_order_of_a_tests_report(project):
    frames = ["train.py:3 in load", "train.py:9 in main"]
    stack = {"is": "stack", "at": 99, "where": "train.py:3", "frames": frames, "is_idle": True}
    made_up(project.folder / "run", ["barrier", ""], notes={1: stack})
    printed = project.cli("triage", "run").stdout
    assert (
        'last):\n  File "train.py", line 9, in main\n  File "train.py", line 3, in load\n'
        in printed
    )
    assert triage(project, "run")["capture"]["stack"] == frames
