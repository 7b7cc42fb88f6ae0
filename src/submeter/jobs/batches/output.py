"""The lines of a batch's output and error files."""

import msgspec

from submeter.core.errors import SubmeterError
from submeter.core.jobs import Batch, Ending, File, Totals
from submeter.core.requests import Object
from submeter.jobs.prompt.results import failed_row
from submeter.store.batches import BatchStore
from submeter.store.files import CONTENT, FileStore

_UNRUN = {
    "expired": "The batch expired before this line ran.",
    "cancelled": "The batch was cancelled before this line ran.",
}


def output_line(batch: Batch, number: int, label: str, response: Object | None, error: Object | None = None) -> bytes:
    name = f"batch_req_{batch.id.removeprefix('batch_')}_{number}"
    return msgspec.json.encode({"id": name, "custom_id": label, "response": response, "error": error})


def refused_line(batch: Batch, number: int, label: str, error: SubmeterError) -> bytes:
    if not batch.input_file_id:
        return msgspec.json.encode(failed_row(msgspec.json.decode(label), error))
    if error.code and error.code.startswith("batch_"):
        return output_line(batch, number, label, None, {"code": error.code, "message": error.message})
    return output_line(batch, number, label, {"status_code": error.status, "request_id": "", "body": error.body()})


async def finish(batch: Batch, ending: Ending, store: BatchStore, files: FileStore, now: float) -> None:
    """Writes the files, in the order of the input. Their ids follow from the batch's, so this can be done twice."""
    totals = (await store.get(batch.tenant_id, batch.id)).totals or Totals()
    totals.failed = batch.lines - totals.completed
    unrun, made = SubmeterError(_UNRUN.get(ending, ""), code=f"batch_{ending}"), {}
    with files.workspace() as good, files.workspace() as bad:
        with (good / CONTENT).open("wb") as output, (bad / CONTENT).open("wb") as errors:
            after = -1
            while page := await store.outcomes(batch.id, after):
                for after, label, ok, body in page:
                    line = body or refused_line(batch, after, label, unrun)
                    (output if ok or not batch.input_file_id else errors).write(line + b"\n")
        await store.check_claim(batch.id)  # Or another may have cleared the lines while they were read.
        for kind, folder in (("output", good), ("error", bad)):
            if size := (folder / CONTENT).stat().st_size:
                file = File(
                    id=f"file-{batch.id.removeprefix('batch_')}-{kind}",
                    tenant_id=batch.tenant_id,
                    filename=f"{batch.id}_{kind}.jsonl",
                    purpose="batch_output",
                    bytes=size,
                    created_at=int(now),
                    expires_at=batch.output_lifetime_s and int(now) + batch.output_lifetime_s,
                )
                await files.add(file, folder, None)
                made[kind] = file.id

    def close(stored: Batch) -> None:
        stored.enter(ending, now)
        stored.totals, stored.output_file_id, stored.error_file_id = totals, made.get("output"), made.get("error")

    await store.edit(batch.id, close)
