from textwrap import dedent

import pytest

from pytest_cudarepro._export.extraction import extract_from
from pytest_cudarepro._util.errors import BadInput


def extract(source, root="test_it", **options):
    return extract_from(dedent(source), [root], **options)


def test_only_what_the_test_needs_is_kept():
    found = extract("""
        import json, os
        from math import pi, tau
        import pytest

        slow = pytest.mark.slow
        os.environ["MODE"] = "fast"
        UNUSED = tau
        # It is a half turn.
        ANGLE = pi

        def angle(): return json

        # This is about pytest.
        @slow
        @pytest.mark.parametrize(
            "angle", [UNUSED]
        )
        def test_it(angle): ANGLE

        if __name__ == "__main__": angle()
    """)
    assert found.imports == ("import os", "from math import pi")
    assert found.definitions == (
        'os.environ["MODE"] = "fast"',
        "# It is a half turn.\nANGLE = pi",
        "def test_it(angle): ANGLE",
    )


def test_a_name_that_is_changed_in_place_keeps_its_definition():
    found = extract("SIZES = [1]\nSIZES += [2]\nfor _ in 'a': SIZES *= 2\ndef test_it(): pass")
    exec("\n".join(found.definitions), names := {})
    assert names["SIZES"] == [1, 2, 1, 2]


def test_a_class_keeps_only_the_tests_that_are_called():
    source = """
        class TestModel:
            pytestmark = []
            def test_step(self): self.test_called()
            def test_called(self): pass
            def test_other(self): pass
            def helper(self): pass
    """
    exec(extract(source, "TestModel.test_step_size_2").definitions[0], names := {})
    members = {name for name in vars(names["TestModel"]) if not name.startswith("__")}
    assert members == {"test_step", "test_called", "helper"}


def test_imports_are_made_absolute_and_found_in_functions():
    source = "from ..lib import a as b\ndef test_it():\n    import numpy.linalg, scipy\n    b"
    found = extract(source, package="project.tests")
    assert found.imports == ("from project.lib import a as b",)
    assert found.inner_packages == ("numpy", "scipy")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def test_it():\n    from . import lib", "a relative import"),
        ("if True:\n    def test_it(): pass", "test_it is not defined at the top"),
    ],
)
def test_what_cannot_be_cut_out_is_named(source, reason):
    with pytest.raises(BadInput, match=reason):
        extract(source)
