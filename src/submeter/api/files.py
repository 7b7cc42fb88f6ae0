"""`/v1/files`."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Form, Query, UploadFile
from fastapi.responses import StreamingResponse

from submeter.api.listing import listed
from submeter.api.services import Anyone, Counted, Server, Services
from submeter.core.jobs import File
from submeter.gateway.access import Caller
from submeter.jobs.buckets import Bucket
from submeter.store.paging import Page

FORM_LIMITS: Any = {"max_files": 4, "max_fields": 16, "max_part_size": 2**16}
"""Fields are held in memory, and so is the first megabyte of each file."""
router = APIRouter(prefix="/v1/files", tags=["v1"], form_limits=FORM_LIMITS)


@router.post("")
async def upload_file(
    file: UploadFile,
    purpose: Annotated[str, Form()],
    server: Server,
    caller: Counted,
    lifetime_s: Annotated[int | None, Form(alias="expires_after[seconds]", ge=3600, le=2_592_000)] = None,
    anchor: Annotated[Literal["created_at"], Form(alias="expires_after[anchor]")] = "created_at",
) -> dict[str, Any]:
    """`purpose` is `batch`, `dataset`, `fine-tune` or `user_data`."""
    return _show(await server.uploads.add(caller.tenant, file.file, file.filename or "", purpose, lifetime_s))


@router.get("")
async def list_files(
    server: Server,
    caller: Anyone,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    page = Page(limit, after, order == "desc")
    return listed(page, list(map(_show, await server.uploads.store.with_purpose(caller.tenant.id, page, purpose))))


@router.get("/bucket")
async def list_bucket(
    server: Server,
    caller: Counted,
    folder: str | None = None,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> dict[str, Any]:
    """What the tenant has in the operator's bucket of training files, one folder at a time. Each id is a URL."""
    bucket = bucket_of(server, caller)
    found = [{"object": "bucket.entry", "id": url} for url in await bucket.urls(folder) if url > after]
    return listed(Page(limit, after), found[: limit + 1]) | {"prefix": bucket.url}


@router.get("/{file_id}")
async def get_file(file_id: str, server: Server, caller: Anyone) -> dict[str, Any]:
    return _show(await server.uploads.store.get(caller.tenant.id, file_id))


@router.get("/{file_id}/content")
async def download_file(file_id: str, server: Server, caller: Anyone) -> StreamingResponse:
    file = await server.uploads.store.get(caller.tenant.id, file_id)
    headers = {
        "content-length": str(file.bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
    }
    return StreamingResponse(
        await server.uploads.store.read(file.id), headers=headers, media_type="application/octet-stream"
    )


@router.delete("/{file_id}")
async def delete_file(file_id: str, server: Server, caller: Anyone) -> dict[str, Any]:
    """A batch that was made from it goes on."""
    await server.uploads.store.delete((await server.uploads.store.get(caller.tenant.id, file_id)).id)
    return {"id": file_id, "object": "file", "deleted": True}


def bucket_of(server: Services, caller: Caller) -> Bucket:
    return Bucket(server.settings.training_url, caller.tenant, server.uploads)


def _show(file: File) -> dict[str, Any]:
    fields = {name: value for name, value in msgspec.structs.asdict(file).items() if value is not None}
    del fields["tenant_id"]
    return {"object": "file", "status": "processed", **fields}
