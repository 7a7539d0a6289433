"""The `hybrid` logger, which is silent until the program or the `log` option sets it up."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from graph.errors import HybridError

LEVELS = {
    "null": logging.CRITICAL + 1,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}

logger = logging.getLogger("hybrid")
_SILENCE = logging.NullHandler()
logger.addHandler(_SILENCE)


def set_level(name: str) -> None:
    """Sets it for the whole process. Records go to standard error unless the program handles them."""
    if name not in LEVELS:
        return
    logger.setLevel(LEVELS[name])
    if logger.handlers == [_SILENCE] and not logging.getLogger().handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("hybrid: %(levelname)s: %(message)s"))
        logger.addHandler(handler)


@contextmanager
def failures_logged() -> Iterator[None]:
    try:
        yield
    except HybridError as error:
        logger.error("the model did not load: %s", error)
        raise
