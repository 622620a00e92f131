"""The command's one error."""


class ParityError(Exception):
    """Ends the command with a message, and no verdict."""
