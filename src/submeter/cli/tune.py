"""`submeter tune` and `submeter jobs`."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from submeter.cli.account import first_endpoint
from submeter.cli.client import Client
from submeter.cli.files import send
from submeter.cli.output import AsJson, print_rows, progress
from submeter.core.errors import SubmeterError

group = typer.Typer(help="Fine-tuning jobs.", no_args_is_help=True)
BaseModel = Annotated[str | None, typer.Option("--model", "-m", help="By default, that of the first chat endpoint.")]
Suffix = Annotated[str, typer.Option(help="Models with one suffix are versions of each other.")]
_FILE_HELP = "JSONL with at least 32 lines of prompt and completion, or messages. A path, or a URL in the bucket."
_JOBS = ("v1", "fine_tuning", "jobs")


def first_base(client: Client) -> str:
    return str(client.call("GET", "v1", "models", first_endpoint(client, "chat"))["model"])


def tune(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help=_FILE_HELP)],
    model: BaseModel = None,
    method: Annotated[Literal["lora", "t-few"] | None, typer.Option(help="By default, the model's first.")] = None,
    suffix: Suffix = "custom",
    cluster: Annotated[str | None, typer.Option(help="By default one of yours, or one made for this job.")] = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    patience: Annotated[int | None, typer.Option(help="Validations without progress before it stops early.")] = None,
    rank: Annotated[int | None, typer.Option(help="LoRA's.")] = None,
    alpha: Annotated[int | None, typer.Option(help="LoRA's.")] = None,
    seed: int | None = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not wait.")] = False,
) -> None:
    """Fine-tune a model on your examples, and print the custom model's name."""
    client = Client(context)
    settings = {"n_epochs": epochs, "learning_rate": learning_rate, "batch_size": batch_size}
    settings |= {"early_stopping_patience": patience, "lora_rank": rank, "lora_alpha": alpha}
    order = {"model": model or first_base(client), "method": method and {"type": method}, "suffix": suffix}
    file_id = None if "://" in file else send(client, Path(file), "fine-tune")["id"]
    try:
        more = {"training_file": file_id or file, "hyperparameters": settings, "cluster": cluster, "seed": seed}
        job = client.call("POST", *_JOBS, body=order | more)
        file_id = job["training_file"]
    finally:  # The job has its own copy.
        if file_id:
            client.call("DELETE", "v1", "files", file_id)
    print(job["id"], file=sys.stdout if detach else sys.stderr, flush=True)
    if not detach:
        try:
            watch(context, job["id"])
        except KeyboardInterrupt:
            sys.exit(f"The job goes on. Follow or stop it with `submeter jobs watch|cancel {job['id']}`.")


@group.command("list")
def list_all(context: typer.Context, as_json: AsJson = False) -> None:
    """List the latest hundred."""
    jobs = Client(context).call("GET", *_JOBS, limit=100)["data"]
    print_rows(jobs, ["id", "model", "cluster", "status", "created_at", "fine_tuned_model"], as_json)


@group.command()
def watch(context: typer.Context, job_id: str) -> None:
    """Show a job's loss and accuracy until it ends, and print its model's name."""
    client, after = Client(context), None
    job: Any = client.call("GET", *_JOBS, job_id)
    with progress("Waiting", job["total_steps"]) as show:
        while True:
            job = client.call("GET", *_JOBS, job_id)
            page = client.call("GET", *_JOBS, job_id, "events", after=after, order="asc", limit=1000)
            for event in page["data"]:
                if "total_steps" in event["data"] and sys.stderr.isatty():
                    show(event["data"]["step"], event["message"].partition(": ")[2])
                elif event["level"] != "error":
                    print(event["message"], file=sys.stderr, flush=True)
            if job["finished_at"] and not page["has_more"]:
                break
            after = page["last_id"] or after
            time.sleep(0.5)
    if job["status"] != "succeeded":
        raise SubmeterError(job["error"]["message"] if job["error"] else "The job was cancelled.")
    print(job["fine_tuned_model"])


@group.command()
def cancel(context: typer.Context, job_id: str) -> None:
    """Stop a job."""
    Client(context).call("POST", *_JOBS, job_id, "cancel")
    print(f"Cancelled {job_id}.")
