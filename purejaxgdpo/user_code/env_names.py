"""Where the name of a user's environment points. Reading a run folder needs this, and no JAX."""

from pathlib import Path

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.legged import is_model
from purejaxgdpo.user_code.source import module_file


def located(name: str, base: Path) -> str:
    """`file.py:function` or `package.module:function` with the file's whole path. An installed one keeps its name."""
    if is_model(name):
        return str((base / Path(name).expanduser()).resolve())
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the environment too, as in {name}:make.")
    place, colon, function = (part.strip() for part in name.rpartition(":"))
    if not colon or place == "__main__":
        return name
    file = base / Path(place).expanduser()
    if not place.endswith(".py") and not file.is_file() and all(map(str.isidentifier, place.split("."))):
        return f"{module_file(place, base) or place}:{function}"
    return f"{file.resolve()}:{function}"
