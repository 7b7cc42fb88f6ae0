"""Custom models come and go here, together with their files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from submeter.control.draft import Draft
from submeter.control.registry import Registry
from submeter.core.catalog import Catalog
from submeter.core.errors import Conflict, InvalidRequest, NotFound
from submeter.core.jobs import File, new_id
from submeter.core.records import OPERATOR, CustomModel, Model, Tenant
from submeter.core.worker import Method
from submeter.store.files import ADAPTER, FileStore, Strays
from submeter.store.tuning import TuningStore


def tunable(catalog: Catalog, owner: str | None, name: str, method: Method | None) -> Model:
    """The base model that has this name, or that stands behind the endpoint that does."""
    endpoint = catalog.endpoint_for(owner, name)
    if catalog.find(CustomModel, (endpoint and endpoint.model) or name, owner):
        raise InvalidRequest(f"`{name}` is a custom model. Tune its base model, on all the examples.", param="model")
    model = catalog.find(Model, name) or (endpoint and catalog.get(Model, catalog.cluster_of(endpoint).model))
    if not isinstance(model, Model):
        raise NotFound(
            f"There is no base model `{name[:200]}`. `submeter models` shows them.",
            code="model_not_found",
            param="model",
        )
    if not (model.fine_tuning and model.tunable):
        raise InvalidRequest(
            f"`{model.name}` offers no fine-tuning. Choose another.", code="not_tunable", param="model"
        )
    if method and method not in model.fine_tuning.methods:
        message = f"`{model.name}` is tuned with {' or '.join(model.fine_tuning.methods)}, and not with {method}."
        raise InvalidRequest(message, code="not_tunable", param="method")
    return model


def check_tenant(catalog: Catalog, tenant_id: str) -> None:
    """After a wait, its name may be another tenant's."""
    if tenant_id != OPERATOR and not catalog.with_id(Tenant, tenant_id):
        raise NotFound("The tenant was deleted.")


class CustomModels:
    def __init__(self, registry: Registry, files: FileStore, jobs: TuningStore, clock: Callable[[], float]) -> None:
        self._registry, self.files, self._jobs, self._clock = registry, files, jobs, clock
        self._strays = Strays(clock)

    async def add(
        self, actor: str, tenant_id: str, folder: Path, suffix: str, within: Tenant | None, **fields: Any
    ) -> CustomModel:
        """It becomes the next version under its suffix."""
        size = sum(path.stat().st_size for path in folder.iterdir())
        file = File(
            id=new_id("file-"),
            tenant_id=tenant_id,
            filename=suffix,
            purpose=ADAPTER,
            bytes=size,
            created_at=int(self._clock()),
        )

        family = f"ft:{fields['base_model']}:{suffix}"
        name = f"{family}:v{await self._jobs.next_version(tenant_id, family)}"

        def plan(draft: Draft) -> CustomModel:
            check_tenant(draft.catalog, tenant_id)
            return draft.create(CustomModel, {"name": name}, file_id=file.id, **fields)

        await self.files.add(file, folder, within)
        try:
            return await self._registry.edit(actor, plan)
        except Conflict, NotFound:
            await self.files.delete(file.id)
            raise

    async def delete(self, actor: str, model: CustomModel) -> None:
        await self._registry.edit(
            actor, lambda draft: draft.delete(draft.catalog.get(CustomModel, model.name, model.tenant))
        )
        await self.files.delete(model.file_id)

    async def sweep(self, _: object) -> None:
        """Removes the files that a crash left without a model."""
        stored = await self.files.adapters()
        await self._registry.catch_up()
        for file_id in self._strays.among(stored - {each.file_id for each in self._registry.catalog.all(CustomModel)}):
            await self.files.delete(file_id)
