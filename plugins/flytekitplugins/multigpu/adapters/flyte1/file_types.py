"""Which of flytekit's values stand for local files."""

from __future__ import annotations

from flytekit import FlyteContextManager, StructuredDataset
from flytekit.types.directory import FlyteDirectory
from flytekit.types.file import FlyteFile


class FlyteFileTypes:
    classes: tuple[type, ...] = (FlyteFile, FlyteDirectory)

    def path_of(self, value: object) -> str | None:
        if isinstance(value, FlyteFile | FlyteDirectory):
            destination = value.remote_path if isinstance(value, FlyteFile) else value.remote_directory
            return "" if value.remote_source or destination is False else str(value.path)
        if isinstance(value, StructuredDataset):
            return (value.uri or "") if value.dataframe is None else ""
        return None

    def drafts_directory(self) -> str:
        return str(FlyteContextManager.current_context().file_access.local_sandbox_dir)

    def working_directory(self) -> str | None:
        parameters = FlyteContextManager.current_context().user_space_params
        return str(parameters.working_directory) if parameters else None
