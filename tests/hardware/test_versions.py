import pytest

from pytest_cudarepro._hardware import versions


@pytest.mark.parametrize(
    ("version", "specifier", "holds"),
    [
        ("2.14.0.dev20260601+cu130", ">=2.14", True),
        ("6.11.0-19-generic", "==6.11.*", True),
        ("550.127.08", ">=550.54", True),
        ("2.9.1", ">=2.10", False),
        (None, "!=1", False),
        ("2.14.0a0+git1234", "<2.14", False),
        ("0.6.3.post1", "==0.6.3", True),
        ("0.6.3.post1", ">=0.6.3.post1", True),
        ("0.6.3.post1", "==0.6.3.post1", True),
        ("0.6.3.post1", "!=0.6.3.post1", False),
        ("0.6.3", ">=0.6.3.post1", False),
        ("2.0.0rc1", ">=2.0.0rc2", False),
        ("2.0.0.dev1", "<2.0.0.dev5", True),
        ("2.14.0.dev20260601+cu130", ">=2.14,<2.14.0.dev20260602", True),
        ("2.14.0.dev20260601+cu130", ">=2.14,<2.14.0.dev20260601", False),
        ("2.13.0+cpu", "==2.13.0+cpu", True),
        ("6.11.0-19-generic", ">=6.11rc1", True),
    ],
)
def test_versions(version, specifier, holds):
    assert versions.holds(version, specifier) is holds
