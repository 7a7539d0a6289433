"""The errors that users catch, and the two signals that stay inside the runtime."""


class HybridError(Exception):
    """The base of every error that Hybrid raises."""


class ModelError(HybridError):
    """The model cannot be read or built."""


class ShapeError(ModelError):
    """An operator can never accept its operands, whatever the input sizes are."""


class OptionError(HybridError, ValueError):
    """An option is unknown, malformed or in conflict with the model."""


class InputError(HybridError, ValueError):
    """A request does not fit the model's inputs."""


class ShapeRangeError(InputError):
    """An axis of an input is outside its range."""


class NodeError(HybridError):
    """A node failed while running."""


class SizeMismatchError(InputError, NodeError):
    """The sizes in a request do not suit one of the nodes."""


class ClosedError(HybridError):
    """The network or the batcher has been closed."""


class OverloadError(HybridError):
    """The queue of a batcher is full."""


class GuardFailure(Exception):
    """An assumption of the plan does not hold for this run, so a more general plan must take it."""


class NeedsValue(Exception):
    """An expansion needs an operand's value, which only the run can supply."""
