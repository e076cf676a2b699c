"""The source of conftests that several test files use."""

LOGGING_FIXTURES = """
def pytest_addoption(parser):
    parser.addoption("--flavour")
    parser.addini("colour", "")

def pytest_runtest_setup(item):
    item.set_up_in = os.getpid()

def pytest_sessionfinish():
    with open("finished", "a") as file:
        print(os.getpid(), file=file)

def log(*words):
    with open("events", "a") as file:
        print(*words, os.getpid(), file=file)

def scoped(scope):
    @pytest.fixture(scope=scope, name=f"per_{scope}")
    def fixture():
        log("up", scope)
        yield os.getpid()
        log("down", scope)
    return fixture

a, b, c, d = map(scoped, ["session", "module", "class", "function"])
"""
