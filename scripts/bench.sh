#!/bin/sh
# Runs every benchmark, one at a time. docs/benchmarks.md lists the variables that name peers and data.
set -eu
run() {
    echo "== $*"
    "${PYTHON:-.venv/bin/python}" -m "$@"
}
given() { [ -n "$2" ] || { echo "== Skipped: $1 is not set" && false; }; }
peer() { [ -z "${LLAMA_SERVER:-}" ] || echo "--llama-server $LLAMA_SERVER --gguf ${GGUF:?}/$1.gguf"; }

for size in ${SIZES:-135M 360M 1.7B}; do
    model=HuggingFaceTB/SmolLM2-$size-Instruct
    run benchmarks.engine --model "$model" $(peer "$size") ${OPENVINO_PYTHON:+--openvino-python "$OPENVINO_PYTHON"}
    if given PROSE "${PROSE:-}"; then run benchmarks.fidelity "$PROSE" --model "$model"; fi
done
run benchmarks.gateway ${LITELLM:+--litellm "$LITELLM"} ${POSTGRESQL:+--database-url "$POSTGRESQL"}
run benchmarks.cache ${LITELLM:+--litellm "$LITELLM"}
for name in fairness adapters; do run "benchmarks.$name" $(peer 135M); done
for name in semantic batches dedicated autoscaling scale interfaces; do run "benchmarks.$name"; done
if given PROSE "${PROSE:-}"; then
    run benchmarks.features "$PROSE" $(peer 135M)
    run benchmarks.embeddings "$PROSE"
fi
if given BANKING_TRAIN "${BANKING_TRAIN:-}"; then
    run benchmarks.tuning "$BANKING_TRAIN"
    run benchmarks.banking "$BANKING_TRAIN" "${BANKING_TEST:?}"
fi
if given TRACE "${TRACE:-}"; then run submeter simulate "$TRACE" --chunk 980 --start-s 15; fi
if given PAIRS "${PAIRS:-}"; then run benchmarks.meaning $PAIRS; fi
