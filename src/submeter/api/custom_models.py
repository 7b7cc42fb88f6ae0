"""`/v1/custom-models`."""

import asyncio
import shutil
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, UploadFile
from fastapi.responses import StreamingResponse

from submeter.api.files import FORM_LIMITS
from submeter.api.listing import Paged
from submeter.api.services import Anyone, Counted, Manager, Server
from submeter.api.tuning import Suffix
from submeter.api.views import all_visible, listing, show, visible
from submeter.control.tuning.models import tunable
from submeter.core.errors import TooLarge
from submeter.core.records import CustomModel
from submeter.core.worker import ADAPTER_FILES

router = APIRouter(prefix="/v1", tags=["custom models"], form_limits=FORM_LIMITS)
_MAX_CONFIG_BYTES = 2**20


@router.get("/custom-models")
async def list_custom_models(server: Server, caller: Anyone, window: Paged) -> dict[str, Any]:
    return listing(server, caller, window, all_visible(server.catalog, caller, CustomModel))


@router.post("/custom-models")
async def import_custom_model(
    config: UploadFile,
    weights: UploadFile,
    model: Annotated[str, Form()],
    server: Server,
    caller: Counted,
    suffix: Annotated[Suffix, Form()] = "custom",
) -> dict[str, Any]:
    """Takes PEFT's two files, and checks them against the base model."""
    if (config.size or 0) > _MAX_CONFIG_BYTES:
        raise TooLarge("`config` is over 1 MiB. Send adapter_config.json there, not the weights.", param="config")
    base, models = tunable(server.catalog, caller.owner, model, None), server.tuning.models
    with models.files.workspace() as folder:
        for name, upload in zip(ADAPTER_FILES, (config, weights), strict=True):
            with (folder / name).open("wb") as file:
                await asyncio.to_thread(shutil.copyfileobj, upload.file, file)
        async with server.tuning.checks.take(caller.tenant):
            method = (await server.tuning.workers.inspect(folder, base)).method
        tunable(server.catalog, caller.owner, base.name, method)
        origin = {"base_model": base.name, "base_source": base.source, "base_version": base.version}
        made = await models.add(
            str(caller), caller.tenant.id, folder, suffix, caller.tenant, tenant=caller.owner, method=method, **origin
        )
    return show(server, caller, made)


@router.get("/custom-models/{name:path}/files/{part}")
async def export_custom_model(
    name: str,
    part: Literal["adapter_config.json", "adapter_model.safetensors"],
    server: Server,
    caller: Anyone,
    tenant: str | None = None,
) -> StreamingResponse:
    model = visible(server.catalog, caller, CustomModel, name, tenant)
    return StreamingResponse(
        await server.tuning.models.files.read(model.file_id, part), media_type="application/octet-stream"
    )


@router.get("/custom-models/{name:path}")
async def get_custom_model(name: str, server: Server, caller: Anyone, tenant: str | None = None) -> dict[str, Any]:
    return show(server, caller, visible(server.catalog, caller, CustomModel, name, tenant))


@router.delete("/models/{name:path}")
@router.delete("/custom-models/{name:path}")
async def delete_custom_model(name: str, server: Server, caller: Manager, tenant: str | None = None) -> dict[str, Any]:
    """It is refused while an endpoint serves the model."""
    await server.tuning.models.delete(str(caller), visible(server.catalog, caller, CustomModel, name, tenant))
    return {"id": name, "object": "model", "deleted": True}
