"""Read the settings in a launch file: a shell script, YAML or JSON. The file is parsed, and never run."""

from __future__ import annotations

from pathlib import Path

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.files import read_text
from pytest_msprobe.tools.env.launch.nested import read_nested
from pytest_msprobe.tools.env.launch.settings import LaunchSettings, LaunchSyntaxError
from pytest_msprobe.tools.env.launch.shell import read_shell

_NESTED = (".yaml", ".yml", ".json")
_SHELL = (".sh", ".bash", ".slurm", ".sbatch", ".env")
_LARGEST = 1 << 20
_REMEDY = "Name a shell script (.sh), a YAML or JSON file, or a golden."


def read_launch(path: Path, shown: str) -> tuple[dict[str, str], list[str]]:
    """Return a file's settings without secrets, addresses and paths, and notes on what was not read."""
    if path.stat().st_size > _LARGEST:
        raise MsprobeError(f"{shown} has over 1 MiB, which is too much for a launch file. {_REMEDY}")
    text = read_text(path, shown).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    suffix = path.suffix.lower()
    settings = LaunchSettings()
    try:
        if suffix in _NESTED:
            read_nested(text, settings)
        elif suffix in _SHELL or (text.startswith("#!") and "sh" in text.partition("\n")[0]):
            read_shell(text, settings)
        else:
            raise MsprobeError(f"{shown} is not a launch file. {_REMEDY}")
    except LaunchSyntaxError as error:
        raise MsprobeError(f"Cannot read {shown}: {error}. Correct it, or leave the file out.") from None
    except RecursionError:
        raise MsprobeError(f"Cannot read {shown}: it is nested too deeply. Leave the file out.") from None
    if not settings.seen:
        raise MsprobeError(f"{shown} has no options, variables or keys. {_REMEDY}")
    return settings.found(), settings.notes
