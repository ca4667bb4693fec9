"""The exceptions that are shown to users without a traceback."""


class MecflError(Exception):
    """An error that the user can correct. The message is one line: the cause, then the remedy."""


class ConfigError(MecflError):
    """A job key, a command option or a settings file is invalid."""


class DataError(MecflError):
    """A data set is unreadable, or is incompatible with the job."""


class ProtocolError(MecflError):
    """A message from another process violates the protocol."""


class MissingDependencyError(MecflError):
    """An optional package is not installed."""
