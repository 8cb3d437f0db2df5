"""What training saves. checkpoints/wave-W/update-U holds the whole state of the runs that train together, and
policies/wave-W/update-U all of it but the simulator's."""

import dataclasses
import shutil
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.storage import archives
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import Result

_KEPT = 2


@dataclass
class Wave:
    """Runs that train together, and how far they have come."""

    number: int
    runs: list[int]
    update: int = 0
    diverged_at: list[int] = field(default_factory=list)  # For each run: the update that ended non-finite, or 0.
    results: list[Result] | None = None  # The final evaluation, once the wave is over.
    width: int = 0  # Of the compiled program, padding included.
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    extended_at: int = 0  # The update at which it had ended, and was evaluated, before it got a larger budget.

    def path(self, root: Path) -> Path:
        return root / f"wave-{self.number}" / f"update-{self.update}"


def save(folder: Folder, wave: Wave, state: Arrays, policy_names: Collection[str]) -> None:
    policies = {name: state[name] for name in policy_names}
    for root, arrays, kept in ((folder.checkpoints, state, _KEPT), (folder.policies, policies, 1)):
        if not wave.path(root).exists():  # A resumed wave may have it already.
            archives.write(wave.path(root), arrays, dataclasses.asdict(wave))
        for old in numbered(wave.path(root).parent, "update")[:-kept]:
            archives.remove(old)


def save_results(folder: Folder, wave: Wave) -> None:
    archives.replace_notes(wave.path(folder.checkpoints), dataclasses.asdict(wave))


def load(folder: Folder, wave: Wave) -> Arrays:
    return archives.read(wave.path(folder.checkpoints))[0]


def latest(folder: Folder) -> Iterator[tuple[Wave, Arrays]]:
    """Each wave's last sound checkpoint."""
    return _latest([folder.checkpoints])


def latest_policies(folder: Folder) -> Iterator[tuple[Wave, Arrays]]:
    """Each wave's last sound policies. A checkpoint holds them too, and stands in where they are missing."""
    return _latest([folder.policies, folder.checkpoints])


def resumable(folder: Folder) -> list[Wave]:
    """The waves to go on from. A folder that had checkpoints and has lost them all is not trained over."""
    waves = [wave for wave, _ in latest(folder)]
    if not waves and (folder.summary.exists() or any(folder.policies.glob("wave-*/update-*"))):
        raise InputError(
            f"{folder.checkpoints} is missing or holds no sound checkpoint, so there is nothing to go on from. "
            f"Nothing was changed. Put it back, or train anew: `{folder.sweep_command}`."
        )
    return waves


def clear_ahead(folder: Folder, waves: Sequence[Wave]) -> None:
    """Set aside whatever training will write again: damaged checkpoints, and the policies that came from them."""
    saved = {wave.number: wave.update for wave in waves}
    for home in (x for root in (folder.checkpoints, folder.policies, folder.kept) for x in numbered(root, "wave")):
        for partial in home.glob(".partial-*"):
            shutil.rmtree(partial)
        for path in numbered(home, "update"):
            if _number(path) > saved.get(_number(home), 0):
                folder.set_aside(path)


def _number(path: Path) -> int:
    return int(path.name.partition("-")[2])


def numbered(parent: Path, prefix: str) -> list[Path]:
    return sorted((path for path in parent.glob(f"{prefix}-*") if path.name.partition("-")[2].isdecimal()), key=_number)


def _latest(roots: Sequence[Path]) -> Iterator[tuple[Wave, Arrays]]:
    for number in sorted({_number(home) for root in roots for home in numbered(root, "wave")}):
        found = [path for root in roots for path in numbered(root / f"wave-{number}", "update")]
        for path in sorted(found, key=_number, reverse=True):
            try:
                state, notes = archives.read(path)
            except archives.DAMAGE as error:
                cause = (str(error).splitlines() or [type(error).__name__])[0][:100]
                warnings.warn(f"{path} is damaged ({cause}). Falling back on another, if there is one.", stacklevel=2)
            else:
                yield Wave(**notes), state
                break
