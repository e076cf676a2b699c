"""Which versions a test asks for, and which of its markers count."""

import pytest

SOURCE = """
import pytest

@pytest.mark.repro("url", expect="wrong-result", fixed_in={"widgets": "0.6.3.post2"})
def test_fixed_in_a_later_post_release(): assert False

@pytest.mark.versions(widgets=">=0.6.3.post1")
def test_needs_this_post_release(): pass

@pytest.mark.versions(absent=">=1")
@pytest.mark.versions(widgets=">=0.1")
def test_stacked(): import absent

@pytest.mark.versions(widgets=">=1")
class TestClass:
    @pytest.mark.versions(widgets="<2")
    def test_method(self): assert False

@pytest.mark.versions(absent=">=1")
@pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.versions(widgets=">=0.1"))])
def test_parameter(n): import absent

@pytest.mark.ranks((2, 3), backend="gloo")
class Base:
    def test_inherited(self): pass

@pytest.mark.gpu(64)
@pytest.mark.ranks((4, 5), backend="gloo")
class TestSizes(Base): pass

class TestKnownBug:
    pytestmark = pytest.mark.repro("url", expect="crash")
    def test_inherited(self): assert False

@pytest.mark.repro("url", expect="wrong-result")
class TestOtherBug(TestKnownBug): pass
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write(SOURCE, prelude="")
    project.write("Name: widgets\nVersion: 0.6.3.post1\n", "widgets-0.6.3.post1.dist-info/METADATA")
    return project.run()


def test_post_releases_are_told_apart(run):
    assert run["test_fixed_in_a_later_post_release"].verdict == "reproduced"
    assert run["test_needs_this_post_release"].outcome == "passed"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("test_stacked", "needs absent>=1"),
        ("TestClass::test_method", "needs widgets<2,>=1"),
        ("test_parameter[1]", "needs absent>=1"),
    ],
)
def test_every_versions_marker_must_hold(run, name, reason):
    assert run[name].outcome == "skipped" and reason in run[name].text, run[name].text


def test_a_class_is_closer_than_its_base(run):
    assert run["TestKnownBug::test_inherited"].verdict == "different-failure"
    assert run["TestOtherBug::test_inherited"].verdict == "reproduced"
    sizes = [name[-2] for name in run.tests if name.startswith("TestSizes")]
    assert sizes == ["4", "5"], run
