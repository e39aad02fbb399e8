"""The error for a wrong command line."""

from treadle_types.errors import TreadleError


class UsageError(TreadleError):
    """The command cannot start as it was given."""
