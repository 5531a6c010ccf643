"""The error that users are meant to read."""


class CarnetError(ValueError):
    """Something the user can mend. The message names the cause and the mend in a sentence or two.

    The command line prints it without a traceback.
    """
