"""The package indexes that the user has configured for pip or uv."""

import configparser
import os
import sys
from pathlib import Path

# A mirror that lacks a file may stay silent until it has fetched all of it.
SILENT_SECONDS = 300


def _pip_setting(name: str) -> str:
    """A pip option as pip finds it: the environment, then its files."""
    if value := os.environ.get("PIP_" + name.upper().replace("-", "_")):
        return value
    home = Path.home()
    system_dirs = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)
    config = configparser.RawConfigParser()
    config.read(  # Later files win.
        [
            *(Path(folder, "pip/pip.conf") for folder in system_dirs),
            "/etc/pip.conf",
            home / ".pip/pip.conf",
            Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf"),
            Path(sys.prefix, "pip.conf"),
            os.environ.get("PIP_CONFIG_FILE", ""),
        ]
    )
    general = config.get("global", name, fallback="")
    return config.get("install", name, fallback=general)


def main_index() -> str:
    """The main index's URL, or "" where the tools' default applies."""
    return (
        os.environ.get("UV_DEFAULT_INDEX")
        or os.environ.get("UV_INDEX_URL")
        or _pip_setting("index-url")
    )


def extra_indexes() -> list[str]:
    return _pip_setting("extra-index-url").split()


def find_links() -> list[str]:
    return _pip_setting("find-links").split()
