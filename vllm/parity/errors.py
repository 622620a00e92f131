"""The command's one error."""

from vllm.fork.commands import CommandError


class ParityError(CommandError):
    """Its text may have several lines, such as the end of a server's log."""

    def lines(self) -> list[str]:
        return str(self).split("\n")
