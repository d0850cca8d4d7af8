"""Exceptions for errors that the user can fix. The command line prints them without a traceback."""


class InputError(ValueError):
    """A file or a setting is invalid. The message names it, and gives the invalid value."""


class VideoError(InputError):
    """A video or an image is missing, empty, truncated, undecodable or beyond the size limits."""


class ThresholdError(InputError):
    """An audited model did not meet `--max-reliance`. The command exits with status 3."""


def get_first_line(error: Exception) -> str:
    """Return the first line of an exception's message, or the exception's type name if it has no message.

    Example:
        >>> get_first_line(TimeoutError())
        'TimeoutError'
    """
    message = str(error).strip()
    if not message:
        return type(error).__name__
    return message.split("\n")[0]
