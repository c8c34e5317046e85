import dataclasses
import traceback
import uuid
from typing import Any

from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .._errors import ConflictError, Error
from .._saves.place import Location, Place, is_url
from .._saves.survey import examine
from . import _files
from ._errors import NoCheckpointError, PartGoneError
from ._load import Load


class CheckpointReader(StorageReader):
    """For load, under any number of ranks. Each reads the byte ranges that it needs.

    It also opens a checkpoint that PyTorch has saved to the URL as files. Every rank makes sure that
    its parts are there before any changes the model.

    PyTorch's metadata and plain objects are pickles, so load only checkpoints whose writers you trust.
    """

    _source: Load | FsspecReader

    def __init__(self, url: Location, **options: Any) -> None:
        self._options = options
        self._place = Place.at(url, options)
        self.load_id = str(uuid.uuid4())

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id:
            self._place = Place.at(checkpoint_id, self._options)
        self.load_id = str(uuid.uuid4())

    @property
    def checkpoint_id(self) -> str:
        return self._place.url

    path = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return is_url(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        try:
            metadata = self._read_metadata(kwargs)
        except Error as error:
            # After a failure load asks again, with its rank. It would then hide any other kind of error behind "metadata is None".
            if "rank" in kwargs:
                raise CheckpointException(str(error), {kwargs["rank"]: (error, traceback.extract_tb(error.__traceback__))}) from error
            raise
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata

    def _read_metadata(self, arguments: dict[str, Any]) -> Metadata:
        (found,) = examine([self._place])
        if found.is_files:
            self._source = _files.reader_of(self._place, self._options)
            metadata: Metadata = self._source.read_metadata(**arguments)
            return metadata
        if found.head.saved is None and found.metadata:
            raise PartGoneError(f"a file of {self._place.url!r:.200} is gone, or a later save has replaced it")
        if found.head.saved is None:
            raise NoCheckpointError(f"there is no complete checkpoint at {self._place.url!r:.200}")
        self._source = Load(self._place, found.head)
        return self._source.metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, "_source"):  # the caller has read the metadata with another reader
            self._read_metadata({})
        self.storage_data = metadata.storage_data
        self._save_id = metadata.storage_meta and metadata.storage_meta.save_id
        if not isinstance(self._source, Load):
            self._source.set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
            if not kwargs.get("use_collectives", True):
                self._save_id = None  # each rank has its own
        elif self._save_id in (None, self._source.save_id):
            self._source.use(metadata)
        else:
            raise ConflictError(f"{self._place.url!r:.200} has been replaced since this metadata was read; load it again")

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """PyTorch has all ranks finish this before any reads."""
        if isinstance(self._source, Load):
            try:
                self._source.check(plan.items)
            except BaseException:
                self._source.end()
                raise
        else:
            _files.check_files(self._place, self._source, plan)
        return dataclasses.replace(plan, storage_data=self._save_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans} - {None}) > 1:
            raise ConflictError(f"the ranks have found different saves at {self._place.url!r:.200}; load it again")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if not isinstance(self._source, Load):
            return self._source.read_data(plan, planner)
        try:
            self._source.read(plan, planner)
        finally:
            self._source.end()
        done: Future[None] = Future()
        done.set_result(None)
        return done
