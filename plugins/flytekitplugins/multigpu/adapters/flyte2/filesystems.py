"""Connections to the blob store, with Flyte 2's settings.

The SDK makes obstore the handler of these protocols, and its adapter overwrites where it was asked only to create.
So each library is named here, and the SDK is not needed.
"""

from __future__ import annotations

import os
from typing import Any

S3_VARIABLES = {
    "endpoint": "FLYTE_AWS_ENDPOINT",
    "access_key_id": "FLYTE_AWS_ACCESS_KEY_ID",
    "secret_access_key": "FLYTE_AWS_SECRET_ACCESS_KEY",
    "addressing_style": "FLYTE_AWS_S3_ADDRESSING_STYLE",
}
AZURE_VARIABLES = {
    "account_name": "AZURE_STORAGE_ACCOUNT_NAME",
    "account_key": "AZURE_STORAGE_ACCOUNT_KEY",
    "tenant_id": "AZURE_TENANT_ID",
    "client_id": "AZURE_CLIENT_ID",
    "client_secret": "AZURE_CLIENT_SECRET",
}
# obstore reads this too. botocore knows it only as AWS_ENDPOINT_URL.
_OBSTORE_ENDPOINT = "AWS_ENDPOINT"


def settings() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, (*S3_VARIABLES.values(), _OBSTORE_ENDPOINT, *AZURE_VARIABLES.values())))


def connect(uri: str, *, anonymous: bool) -> Any:
    match protocol := uri.partition("://")[0]:
        case "s3" | "s3a":
            from s3fs import S3FileSystem

            given = _values_of(S3_VARIABLES)
            return S3FileSystem(
                anon=anonymous,
                endpoint_url=given["endpoint"] or os.environ.get(_OBSTORE_ENDPOINT) or None,
                key=given["access_key_id"],
                secret=given["secret_access_key"],
                config_kwargs={"s3": {"addressing_style": style}} if (style := given["addressing_style"]) else {},
                skip_instance_cache=True,
            )
        case "gs" | "gcs":
            from gcsfs import GCSFileSystem

            return GCSFileSystem(**({"token": "anon"} if anonymous else {}), skip_instance_cache=True)
        case "abfs" | "abfss" | "az":
            from adlfs import AzureBlobFileSystem

            given = _values_of(AZURE_VARIABLES)
            _, has_account, host = uri.split("/")[2].partition("@")
            given["account_name"] = given["account_name"] or (host.partition(".")[0] if has_account else None)
            if not given["client_secret"]:  # A workload identity, which Azure's own chain of credentials finds.
                given.update(client_id=None, tenant_id=None)
            return AzureBlobFileSystem(**given, anon=anonymous, skip_instance_cache=True)
    import fsspec

    return fsspec.filesystem(protocol, skip_instance_cache=True)


def _values_of(variables: dict[str, str]) -> dict[str, str | None]:
    return {name: os.environ.get(variable) or None for name, variable in variables.items()}
