"""Settings that a flag or an environment variable can give."""

import argparse
import os
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Flags(Generic[ConfigT]):
    """A `--PREFIX-NAME` flag for each field of `config`."""

    config: type[ConfigT]
    prefix: str
    variables: dict[str, str]

    def flag(self, name: str) -> str:
        return f"--{self.prefix}-{name.replace('_', '-')}"

    def given(self, args: argparse.Namespace) -> dict[str, Any]:
        config: Any = self.config
        keys = {f.name: f"{self.prefix}_{f.name}" for f in fields(config)}
        return {name: getattr(args, key) for name, key in keys.items() if key in args}

    def from_variables(self) -> dict[str, Any]:
        named = self.variables.items()
        return {name: os.environ[v] for name, v in named if os.environ.get(v)}

    def build(self, flags: dict[str, Any], others: dict[str, Any]) -> ConfigT:
        """`flags` override `others`. An error names the flag or variable at fault."""
        try:
            return self.config(**others | flags)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            source = self.flag(name) if name in flags else self.variables[name]
            raise ValueError(f"{source}={first['input']!r}: {first['msg']}") from None
