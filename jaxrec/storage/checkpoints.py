"""A run's Orbax checkpoints: the latest and the best."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.files import read_json
from jaxrec.models.sharding import ItemSharding
from jaxrec.storage.checksums import compute_checksum, verify_checksum

_RESTORE_HINT = "Restore it from a copy, or train in a new --workdir."


class Checkpoints:
    """Each checkpoint has the items `params`, `rest` (the other training state) and `progress` (the history).

    Each process writes its own shards of a sharded table, including the padding, which reading removes.
    """

    def __init__(self, directory: Path, item_sharding: ItemSharding | None = None):
        """Opens `directory`, for saving arrays in the layout `item_sharding`, and deletes incomplete checkpoints."""
        self._directory, self._item_sharding, self._policy = directory, item_sharding, _LatestAndBestPolicy()
        options = ocp.CheckpointManagerOptions(
            cleanup_tmp_directories=True,
            preservation_policy=self._policy,
            # A bucket and its mount cannot rename a directory.
            atomicity_options=ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE),
        )
        self._manager = ocp.CheckpointManager(directory.absolute(), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def has_step(self, step: int) -> bool:
        """Returns whether the checkpoint of `step` is complete."""
        return (self._directory / str(step) / "commit_success.txt").exists()

    def save(self, step: int, params: Any, training_state: Any, history: Any, best_step: int | None) -> None:
        """Starts to save a checkpoint with checksums, after which every other one except `best_step`'s is deleted.

        The arrays must not be donated before `wait_until_saved` returns. An error is raised by the next call.
        """
        self.wait_until_saved()
        self._policy.best_step = best_step
        arrays = jax.tree.map(_convert_unless_sharded, {"params": params, "rest": training_state})
        checksums = {name: compute_checksum(tree) for name, tree in (arrays | {"progress": history}).items()}
        metadata = {"checksums": checksums}
        if self._item_sharding and self._item_sharding.shard_count > 1:
            metadata["item_sharding"] = asdict(self._item_sharding)
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        history_item = ocp.args.JsonSave(history | metadata)
        self._manager.save(step, args=ocp.args.Composite(**items, progress=history_item), force=True)

    def wait_until_saved(self) -> None:
        """Blocks until the last `save` is complete, and raises its error."""
        self._manager.wait_until_finished()

    def restore(self, step: int, params: Any, training_state: Any) -> tuple[Any, Any, Any]:
        """Returns the parameters, training state and history of `step`, as NumPy arrays for any number of devices.

        Args:
            step: The checkpoint's step.
            params: The shapes and types of the parameters, without padding.
            training_state: The shapes and types of the other training state, without padding.

        Raises:
            JaxrecError: If the checkpoint is missing or corrupt.
        """
        self.wait_until_saved()
        recovery_hint = _RESTORE_HINT
        if earlier_steps := [other_step for other_step in self._manager.all_steps() if other_step < step]:
            recovery_hint = f"Delete that directory to resume from step {max(earlier_steps):,}."
        with _translate_corruption_errors(self._directory / str(step), recovery_hint):
            history, checksums, saved_sharding = _read_progress(self._directory / str(step))
            shapes = jax.eval_shape(saved_sharding.pad_tables, {"params": params, "rest": training_state})
            templates = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
            items = {name: ocp.args.StandardRestore(tree) for name, tree in templates.items()}
            restored = dict(self._manager.restore(step, args=ocp.args.Composite(**items))) | {"progress": history}
            for name, checksum in checksums.items():
                verify_checksum(restored[name], checksum)
            return *saved_sharding.trim_padding((restored["params"], restored["rest"])), history


def read_params(directory: Path, step: int) -> Any:
    """Returns a checkpoint's parameters on the host. It writes nothing, so `directory` may be read-only or in use."""
    checkpoint = directory / str(step)
    with _translate_corruption_errors(checkpoint, _RESTORE_HINT), ocp.PyTreeCheckpointer() as checkpointer:
        _, checksums, saved_sharding = _read_progress(checkpoint)
        path = checkpoint.absolute() / "params"
        leaves = checkpointer.handler.metadata(path).tree
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
        params = checkpointer.restore(path, restore_args=restore_args)
        if "params" in checksums:
            verify_checksum(params, checksums["params"])
        return saved_sharding.trim_padding(params)


def _read_progress(checkpoint: Path) -> tuple[dict[str, Any], dict[str, int], ItemSharding]:
    """Returns the history, any checksums by item, and the layout that the arrays were saved in."""
    history = read_json(checkpoint / "progress" / "metadata")
    checksums, sharding_fields = history.pop("checksums", {}), history.pop("item_sharding", {"item_count": 0})
    return history, checksums, ItemSharding(**sharding_fields)


def _convert_unless_sharded(array: Any) -> Any:
    return array if isinstance(array, jax.Array) and not array.is_fully_replicated else np.asarray(array)


@contextmanager
def _translate_corruption_errors(checkpoint: Path, recovery_hint: str) -> Iterator[None]:
    try:
        with translate_system_errors():
            yield
    except JaxrecError:
        raise
    except Exception as error:  # Orbax and TensorStore report corruption with many types, including Exception itself
        cause = " ".join(str(error).split())[:200]
        raise JaxrecError(f"The checkpoint {checkpoint} is missing or corrupt ({cause}). {recovery_hint}") from None


class _LatestAndBestPolicy:
    """An Orbax preservation policy. The caller names the best step, so no metric is stored for Orbax to compare."""

    best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        latest_step = max((checkpoint.step for checkpoint in checkpoints), default=None)
        return [checkpoint.step in (latest_step, self.best_step) for checkpoint in checkpoints]
