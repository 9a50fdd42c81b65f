"""Which of flytekit's values stand for local files, and which for datasets."""

from __future__ import annotations

from flytekit import FlyteContextManager, StructuredDataset
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile
from flytekit.types.structured import StructuredDatasetTransformerEngine


class FlyteFileTypes:
    classes: tuple[type, ...] = (FlyteFile, FlyteDirectory)

    def path_of(self, value: object) -> str | None:
        if isinstance(value, FlyteFile | FlyteDirectory):
            destination = value.remote_path if isinstance(value, FlyteFile) else value.remote_directory
            return "" if value.remote_source or destination is False else str(value.path)
        if isinstance(value, StructuredDataset):
            return (value.uri or "") if value.dataframe is None else ""
        return None

    def dataset_in(self, value: object) -> object | None:
        if isinstance(value, StructuredDataset):
            data: object = value.dataframe
            return data if data is not None else str((value.literal or value).uri)
        return value if type(value) in StructuredDatasetTransformerEngine.ENCODERS else None

    def drafts_directory(self) -> str:
        return str(FlyteContextManager.current_context().file_access.local_sandbox_dir)

    def working_directory(self) -> str | None:
        parameters = FlyteContextManager.current_context().user_space_params
        return str(parameters.working_directory) if parameters else None
