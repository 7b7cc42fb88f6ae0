"""OpenTelemetry traces. This is imported only when they are asked for."""

import time
from importlib.metadata import version
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from submeter.api.exchange import Exchange

_OPERATIONS = {"/v1/completions": "text_completion", "/v1/embeddings": "embeddings"}


class Traces:
    """A request's span is made once it has ended, from what its log line holds, so no stage needs to know of it."""

    def __init__(self) -> None:
        defaults = Resource.create({"service.name": "submeter", "service.version": version("submeter")})
        self._provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer, self._propagator = self._provider.get_tracer("submeter"), TraceContextTextMapPropagator()

    def add(self, exchange: Exchange) -> str:
        """Returns the trace's id."""
        scope, call, caller = exchange.scope, exchange.call, exchange.caller
        name = f"{scope['method']} {exchange.route or ''}".strip()
        attributes: dict[str, Any] = {
            "http.request.method": scope["method"],
            "http.route": exchange.route,
            "http.response.status_code": exchange.status or None,
            "error.type": exchange.code,
            "submeter.request_id": exchange.id,
            "submeter.tenant": caller.tenant.name if caller else None,
        }
        if call and (entry := call.entry):
            operation = _OPERATIONS.get(scope["path"], "chat")
            name = f"{operation} {entry.endpoint}"
            attributes |= {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "submeter",
                "gen_ai.request.model": entry.endpoint,
                "gen_ai.response.model": entry.model,
                "gen_ai.usage.input_tokens": entry.prompt_tokens,
                "gen_ai.usage.output_tokens": entry.completion_tokens,
                "gen_ai.response.time_to_first_chunk": call.first_token_s,
                "submeter.cache": entry.cache,
                "submeter.outcome": entry.outcome,
            }
        carried = {key.decode(): text.decode("latin-1") for key, text in scope["headers"] if key.startswith(b"trace")}
        span = self._tracer.start_span(
            name,
            self._propagator.extract(carried),
            SpanKind.SERVER,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=time.time_ns() - int(exchange.elapsed_s * 1e9),
        )
        if exchange.status >= 500 or (exchange.code and exchange.status == 200):
            span.set_status(StatusCode.ERROR)
        span.end()
        return f"{span.get_span_context().trace_id:032x}"

    def close(self) -> None:
        self._provider.shutdown()
