"""Why weights were not switched. The routes give each kind a status of its own."""


class PerturbError(Exception):
    pass


class BadInput(PerturbError, ValueError):
    """What was asked for is malformed. Nothing was touched."""


class Refusal(PerturbError):
    """These weights cannot be perturbed as asked. Nothing was touched."""


class JournalError(PerturbError):
    """The journal cannot be written or read. Nothing was touched."""


class Failure(PerturbError):
    """Something broke on the way. The message says which weights are left."""
