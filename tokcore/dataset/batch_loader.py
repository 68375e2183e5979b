"""The loader: one rank's batches, epoch by epoch, from a place that a checkpoint can keep.

An epoch is a shuffled view. All ranks take its records in that order, a step at a time, so one number says how far they
have come, whatever their count and their batch size.
"""

import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from typing import Annotated, Any, Generic, NamedTuple, Protocol, Self, TypeVar

import msgspec

from tokcore.core.errors import UsageError, cause_of
from tokcore.core.schema import Schema
from tokcore.dataset.batches import filler_like, model_inputs

Collate = Callable[[list[dict[str, Any]]], Any]
Count = Annotated[int, msgspec.Meta(ge=0)]

# The options of torch's DataLoader that leave the batches and their order as they are.
_TORCH_OPTIONS = (
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)
# Places in the memory that a loader shares with its copies in a DataLoader's workers.
_EPOCH, _SEEN, _WORKERS_BEGAN = range(3)


class Identity(msgspec.Struct, frozen=True):
    """Which records a view holds. It has no path, since ranks may mount the dataset in different places."""

    dataset: str  # A hash of the split's shards.
    version: int
    split: str
    view: str  # A hash of the slices and shuffles.


class _State(Identity, frozen=True, omit_defaults=True):
    seed: int | None  # None if the records are not shuffled.
    epoch: Count
    seen: Count  # The epoch's records that all ranks together have been handed.
    # StatefulDataLoader keeps a state for each worker: the next step after `seen`, and the sizes that define steps.
    worker: tuple[Count, list[int]] | None = None


class View(Protocol):
    """What a loader needs of a `Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: slice, /) -> Self: ...
    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]: ...
    def shuffled(self, seed: int, epoch: int) -> Self: ...
    def origins(self, index: int) -> list[dict[str, Any]]: ...
    def _require_identity(self, identity: Identity) -> None: ...


Data = TypeVar("Data", bound=View)


class _Steps(NamedTuple):
    """How the records of an epoch are dealt out, from the place `start` on."""

    epoch: int
    start: int
    records: int
    batch_size: int
    world_size: int
    drop_last: bool

    @property
    def total(self) -> int:
        steps, rest = divmod(self.records - self.start, self.batch_size * self.world_size)
        return steps + 1 if rest and not self.drop_last else steps

    def seen_before(self, step: int) -> int:
        seen = min(self.start + step * self.batch_size * self.world_size, self.records)
        if 0 < step == self.total - 1 and self.batch_size > 1:
            return min(seen, self.records - self.world_size)  # The step before leaves a record for every rank.
        return seen

    def share(self, step: int, rank: int) -> slice:
        return slice(self.seen_before(step) + rank, self.seen_before(step + 1), self.world_size)

    @property
    def leaves_a_rank_idle(self) -> bool:
        return self.total > 0 and self.seen_before(self.total) - self.seen_before(self.total - 1) < self.world_size


class BatchMaker(Generic[Data]):
    """Reads and collates a batch. It has no place of its own, so any worker can make any batch."""

    def __init__(self, data: Data, seed: int | None, collate: Collate | None, schema: Schema, pad_id: int) -> None:
        self.data, self.seed, self.schema = data, seed, schema
        self._collate, self._pad_id = collate, pad_id
        self._latest: tuple[int, Data] | None = None

    def order_of(self, epoch: int) -> Data:
        if self.seed is None:
            return self.data
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self.data.shuffled(self.seed, epoch)
        return self._latest[1]

    def __getitem__(self, task: tuple[int, slice]) -> Any:
        epoch, share = task
        records = self.order_of(epoch).__getitems__(range(len(self.data))[share])
        if not records and self.schema.sequences:
            records = [filler_like(self.data.__getitems__([0])[0], self.schema, self._pad_id)]
        return self._collate(records) if self._collate else model_inputs(records, self.schema, self._pad_id)


class _Tasks:
    """The sampler of a loader's own DataLoader, which outlives a pass if its workers are persistent."""

    upcoming: Iterator[tuple[int, slice]] = iter(())

    def __iter__(self) -> Iterator[tuple[int, slice]]:
        return self.upcoming


class Loader(Generic[Data]):
    """One rank's batches. Get one from `Dataset.loader`. It is for one thread at a time."""

    def __init__(
        self,
        maker: BatchMaker[Data],
        identity: Identity,
        batch_size: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        torch_options: Mapping[str, Any],
    ) -> None:
        require_batch_size(batch_size)
        if unknown := sorted(torch_options.keys() - _TORCH_OPTIONS):
            raise UsageError(
                f"A loader has no option {unknown[0]}. Of DataLoader's, it takes {', '.join(_TORCH_OPTIONS)}."
            )
        self._maker, self._identity, self._torch_options = maker, identity, dict(torch_options)
        self._rank, world_size = _checked_ranks(rank, world_size)
        self._steps = _Steps(0, 0, len(maker.data), int(batch_size), world_size, drop_last)
        self._done = 0  # Steps handed over.
        self._has_ended = self._worker_resumes = False
        self._shared = RawArray("q", 3)
        self._torch_loader: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes it an IterableDataset for `isinstance`, whenever torch is imported, without importing torch."""
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(Loader)
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        """Only a process that is being started can inherit shared memory. Any other copy gets its own."""
        return vars(self) | {"_torch_loader": None} | ({} if get_spawning_popen() else {"_shared": self._shared[:]})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._shared, list):
            self._shared = RawArray("q", self._shared)

    def __repr__(self) -> str:
        return f"<tokcore loader of {self._maker.data!r}, epoch {self.epoch}, {self._seen:,} seen>"

    def __len__(self) -> int:
        """The batches of this epoch, from where it began or was resumed. Every rank has as many."""
        return self._steps.total

    @property
    def epoch(self) -> int:
        return self._steps.epoch

    @property
    def _seen(self) -> int:
        return self._steps.seen_before(self._done)

    def records_of(self, step: int) -> Data:
        """A view of the records in this rank's batch number `step`, from where the epoch began or was resumed."""
        if not 0 <= operator.index(step) < len(self):
            raise IndexError(f"Step {step} is out of range: there are {len(self):,}.")
        return self._maker.order_of(self.epoch)[self._steps.share(step, self._rank)]

    def origins(self, step: int) -> list[list[dict[str, Any]]]:
        """`Dataset.origins` of each record in that batch."""
        records = self.records_of(step)
        return [records.origins(index) for index in range(len(records))]

    def set_epoch(self, epoch: int) -> None:
        """Another epoch begins at its start, in an order of its own. The present one keeps its place."""
        if operator.index(epoch) < 0:
            raise UsageError(f"Epochs count from 0, so there is no epoch {epoch}.")
        if epoch != self.epoch:
            self._move(int(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed over, as JSON's types. It is the same on every rank."""
        seen, own = self._seen, None
        if worker := _torch_worker():
            seen, own = self._steps.start, (self._done, self._sizes(worker))
        elif self._shared[_WORKERS_BEGAN]:
            raise UsageError(
                "A DataLoader's workers are reading this loader, so it cannot tell which batches were handed over. "
                "Give num_workers to data.loader() and iterate over that, or use torchdata's StatefulDataLoader."
            )
        identity = msgspec.structs.asdict(self._identity)
        return msgspec.to_builtins(_State(**identity, seed=self._maker.seed, epoch=self.epoch, seen=seen, worker=own))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`, which may be from another number of ranks or another batch size."""
        saved, worker = self._checked(state), _torch_worker()
        if (saved.worker and saved.worker[1]) != (worker and self._sizes(worker)):
            raise UsageError(
                "A StatefulDataLoader resumes only with the same workers, batch size and ranks. To be free to change "
                "them, give num_workers to data.loader() and save its own state."
            )
        if saved.worker:
            self._steps, self._done = self._steps._replace(epoch=saved.epoch, start=saved.seen), saved.worker[0]
            self._worker_resumes = True
        # An epoch's end is the next one's start. StatefulDataLoader loads its state only after `set_epoch`.
        elif (saved.epoch + 1, saved.seen, 0) != (self.epoch, self._steps.records, self._seen):
            self._move(saved.epoch, saved.seen)

    def _checked(self, state: Mapping[str, Any]) -> _State:
        try:
            saved = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not what a loader's state_dict() gave: {cause_of(error)}.") from None
        self._maker.data._require_identity(saved)
        if saved.seed != self._maker.seed:
            option = "shuffle=False" if saved.seed is None else f"seed={saved.seed}"
            raise UsageError(f"The state is of the records in another order. Make the loader with {option}.")
        if saved.seen > self._steps.records:
            raise UsageError(f"The state is damaged: it has seen {saved.seen:,} of {self._steps.records:,} records.")
        return saved

    def _sizes(self, worker: Any) -> list[int]:
        return [worker.num_workers, self._steps.batch_size, self._steps.world_size]

    def _move(self, epoch: int, seen: int) -> None:
        self._steps, self._done, self._has_ended = self._steps._replace(epoch=epoch, start=seen), 0, False
        self._shared[:] = epoch, seen, False

    def __iter__(self) -> Iterator[Any]:
        """The rest of the epoch. After a loop has run to its end, the next one has the whole epoch again."""
        if not (worker := _torch_worker()):
            return self._hand_over()
        if not self._worker_resumes:  # A persistent worker's copy of the loader may be epochs old.
            self._steps = self._steps._replace(epoch=self._shared[_EPOCH], start=self._shared[_SEEN])
            self._done = worker.id
        self._worker_resumes = False
        return self._workers_share(worker)

    def _hand_over(self) -> Iterator[Any]:
        if self._has_ended:
            self._move(self.epoch, 0)
        while self._done < len(self):
            steps = self._steps
            for done, batch in enumerate(self._batches(range(self._done, len(self))), self._done + 1):
                self._done = done
                self._shared[_SEEN] = self._seen
                yield batch
                if self._steps is not steps or self._done != done:
                    break  # The place was moved meanwhile, so what was fetched ahead is of no use.
        self._has_ended = True

    def _batches(self, numbers: range) -> Iterator[Any]:
        steps = self._checked_steps()
        tasks = ((steps.epoch, steps.share(number, self._rank)) for number in numbers)
        if not self._torch_options:
            return map(self._maker.__getitem__, tasks)
        if self._torch_loader is None:
            self._torch_loader = import_module("torch.utils.data").DataLoader(
                self._maker, batch_size=None, sampler=_Tasks(), **self._torch_options
            )
        self._torch_loader.sampler.upcoming = tasks
        return iter(self._torch_loader)

    def _workers_share(self, worker: Any) -> Iterator[Any]:
        """In a worker of a user's DataLoader, which takes a batch from each worker in turn."""
        steps = self._checked_steps()
        if worker.id == 0:
            if self._shared[_WORKERS_BEGAN] and self._shared[_SEEN]:
                raise UsageError(
                    "A DataLoader's workers have read this resumed epoch already, and would skip its beginning. "
                    "Call the loader's set_epoch with the next epoch."
                )
            self._shared[_WORKERS_BEGAN] = True
        while self._done < steps.total:
            batch = self._maker[steps.epoch, steps.share(self._done, self._rank)]
            self._done += worker.num_workers
            yield batch

    def _checked_steps(self) -> _Steps:
        """Every rank refuses alike, and at the epoch's start rather than its end."""
        schema = self._maker.schema
        # A loss ignores the class -100, and has nothing to learn from a pair of equal sides.
        learns_from_filler = (schema.label and schema.label.type != "int") or len(schema.parts) == 1
        if self._steps.leaves_a_rank_idle and schema.sequences and learns_from_filler:
            raise UsageError(
                f"The epoch's last step has fewer records than the {self._steps.world_size} ranks, and a model would "
                "learn from a filler of this kind of record. Give a larger batch_size, or drop_last=True."
            )
        return self._steps


def _torch_worker() -> Any:
    """The `id` and `num_workers` of this process, if it is a DataLoader's worker."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data.get_worker_info() if torch_data else None


def require_batch_size(size: int) -> None:
    if operator.index(size) < 1:
        raise UsageError(f"A batch holds at least one record, not {size}.")


def require_rank(rank: int, world_size: int) -> None:
    if not 0 <= operator.index(rank) < operator.index(world_size):
        raise UsageError(f"Rank {rank} is not one of {world_size}: ranks count from 0.")


def _checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """They are never guessed, since processes that share one copy of a model must get the same batches."""
    if rank is None and world_size is None and not _is_distributed():
        return 0, 1
    if rank is None or world_size is None:
        raise UsageError(
            "Give the loader both rank and world_size, or every process of a distributed job would train on the same "
            "records. They count the copies of the model, as in rank=0, world_size=1."
        )
    require_rank(rank, world_size)
    return int(rank), int(world_size)


def _is_distributed() -> bool:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "") not in ("", "1")
