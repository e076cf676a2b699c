"""What the comparison raises. Each sort has its class, by which a sweep groups failures."""


class WrongShape(AssertionError):
    """A structure, a shape, a dtype or a local shard is not what it must be."""


class WrongOutput(AssertionError):
    """The values of an output differ, or those of an input after the call."""


class WrongGradient(AssertionError):
    pass


class CannotCompare(ValueError):
    """The function or its inputs allow no comparison. It says nothing about the ranks."""
