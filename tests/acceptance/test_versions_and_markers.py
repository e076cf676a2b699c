"""Which versions a test asks for, and which of its markers count."""

import pytest

SOURCE = """
import pytest

@pytest.mark.repro("url", expect="wrong-result", fixed_in={"widgets": "0.6.3.post2"})
def test_fixed_in_a_later_post_release(): assert False

@pytest.mark.versions(widgets=">=0.6.3.post1")
def test_needs_this_post_release(): pass
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write(SOURCE, prelude="")
    project.write("Name: widgets\nVersion: 0.6.3.post1\n", "widgets-0.6.3.post1.dist-info/METADATA")
    return project.run()


def test_post_releases_are_told_apart(run):
    assert run["test_fixed_in_a_later_post_release"].verdict == "reproduced"
    assert run["test_needs_this_post_release"].outcome == "passed"
