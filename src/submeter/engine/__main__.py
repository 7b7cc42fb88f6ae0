"""A worker process. `core/worker.py` describes its protocol with the server."""

import sys
from pathlib import Path

import msgspec
import uvloop
from huggingface_hub.utils.tqdm import disable_progress_bars

from submeter.core.errors import SubmeterError
from submeter.core.worker import AdapterFacts, Failed, ModelFacts, Ready, WorkerSpec
from submeter.engine.adapters.peft_loader import load_adapter
from submeter.engine.models.config import ModelConfig
from submeter.engine.models.files import METADATA_PATTERNS, read_license, resolve_model_directory
from submeter.engine.pooling.config import PoolingConfig
from submeter.engine.server.parent_watchdog import start_parent_watchdog


def describe_model(kind: str, source: str) -> ModelFacts:
    directory = resolve_model_directory(source, METADATA_PATTERNS)
    provenance = read_license(directory), None if Path(source).is_absolute() else directory.name
    if kind == "embedding":
        pooling = PoolingConfig.from_directory(directory)
        family = pooling.hf_config.get("model_type", "unknown")
        return ModelFacts(family, pooling.count_parameters(), pooling.max_tokens, *provenance, pooling.dimensions)
    config = ModelConfig.from_directory(directory)
    return ModelFacts(
        config.family,
        config.count_parameters(),
        config.context_tokens,
        *provenance,
        kv_values_per_token=2 * config.num_layers * config.num_kv_heads * config.head_dim,
        embedding_parameters=config.vocab_size * config.hidden_size,
    )


def inspect_adapter(adapter_directory: str, source: str, revision: str) -> AdapterFacts:
    try:
        config = ModelConfig.from_directory(resolve_model_directory(source, METADATA_PATTERNS, revision or None))
    except SubmeterError as error:  # A tenant reads the report, and this message may name the operator's directories.
        print(error.message, file=sys.stderr)
        raise SubmeterError("The base model cannot be read. The server's log has the details.") from None
    return AdapterFacts(load_adapter(Path(adapter_directory), config).method)


def serve_model(spec: WorkerSpec) -> None:
    # Imported here to keep `describe` fast.
    from submeter.engine.server.embedding_service import load_embedding_service
    from submeter.engine.server.generation_service import load_generation_service
    from submeter.engine.server.http_server import run_server

    load_service = load_embedding_service if spec.kind == "embedding" else load_generation_service
    uvloop.run(run_server(spec, load_service, _write_message))


def _write_message(message: AdapterFacts | ModelFacts | Ready | Failed) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


def main(command: str, *arguments: str) -> None:
    try:
        if command in ("describe", "inspect"):
            disable_progress_bars()
            _write_message(describe_model(*arguments) if command == "describe" else inspect_adapter(*arguments))
        else:
            spec = msgspec.json.decode(sys.stdin.readline(), type=WorkerSpec)
            start_parent_watchdog()
            serve_model(spec)
    except SubmeterError as error:
        _write_message(Failed(error.message))
    except Exception as error:
        _write_message(Failed(f"{type(error).__name__}: {error}"))
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
