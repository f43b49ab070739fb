"""A folder with the latest few snapshots of one run."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from lamina.errors import DamagedFileError, StateError
from lamina.ir.options import whole
from lamina.train.checkpoints import snapshots
from lamina.train.checkpoints.snapshots import Position
from lamina.train.step.learner import Learner
from lamina.train.storage import files, locks

NAME = re.compile(r"step-([0-9]+)\.safetensors")
LOCK = ".lamina.lock"


@contextlib.contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep all other runs out of `folder`, whether of this process or another."""
    with files.attempting("use the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
    with locks.locked(folder / LOCK) as is_free:
        if not is_free:
            raise StateError(
                f"{files.quoted(folder)} is in use by another run, and their checkpoints would "
                "mix; wait for it to end, or choose another folder"
            )
        yield


class Checkpoints:
    def __init__(self, folder: files.PathLike, every: int | None, keep: int) -> None:
        self.folder = files.path_of(folder, "checkpoint_dir").absolute()
        self.every = None if every is None else whole(every, "checkpoint_every")
        self.keep = whole(keep, "keep_checkpoints")
        self._newest = 0
        """The step of the checkpoint that was last saved or restored."""

    def saved(self) -> dict[int, Path]:
        """The files by their step, newest first."""
        with files.attempting("use the folder", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            matches = [(NAME.fullmatch(path.name), path) for path in self.folder.iterdir()]
        return dict(sorted(((int(m[1]), path) for m, path in matches if m), reverse=True))

    def require_none(self) -> None:
        if self.saved():
            raise StateError(
                f"{files.quoted(self.folder)} holds checkpoints already; go on from them with "
                "resume=True, where epochs is the total, or choose another checkpoint_dir"
            )

    def save(self, learner: Learner, position: Position) -> None:
        """Only once the new one is safely on the disk do older ones make way."""
        step = learner.model.current_step
        snapshots.save(learner, position, self.folder / f"step-{step:09}.safetensors")
        saved = self.saved()
        # Those beyond the newest were found damaged, and must not displace a sound one. Those up to
        # it were undone by `Trainer.restore`, and would be resumed in place of this one.
        earlier = [path for number, path in saved.items() if number <= step]
        undone = [path for number, path in saved.items() if step < number <= self._newest]
        for path in [*undone, *earlier[self.keep :]]:
            locks.remove(path)
        self._newest = step

    def restore(self, learner: Learner) -> Position:
        """Restore the newest sound checkpoint. In an empty folder a run starts from scratch."""
        damage = []
        for step, path in self.saved().items():
            try:
                position = snapshots.restore(learner, path)
            except DamagedFileError as error:
                damage.append(str(error))
                continue
            if damage:
                message = "; ".join([*damage, f"resuming from {files.quoted(path)}"])
                warnings.warn(message, stacklevel=5)
            self._newest = step
            return position
        if damage:
            raise DamagedFileError(f"no checkpoint can be resumed: {'; '.join(damage)}")
        return Position()
