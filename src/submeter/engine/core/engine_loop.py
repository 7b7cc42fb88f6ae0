"""The step loop: schedule, execute, sample, and hand the tokens to the output side."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal

from submeter.engine.core.model_runner import (
    NON_FINITE_LOGITS,
    ModelRunner,
    SamplerOutput,
    ScheduledBatch,
    StepPreempted,
    TokenLogprobs,
)
from submeter.engine.core.scheduler import Scheduler
from submeter.engine.core.sequence import Sequence

FLUSH_INTERVAL_S = 0.025
"""Tokens that are sampled faster than this are emitted together, since each send competes with the model thread."""


class SequenceOutput:
    """The tokens that one sequence has sampled since its previous output."""

    __slots__ = ("finish_reason", "logprobs", "sequence", "token_ids")

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        """One for each token if the sequence sets `top_logprobs`. Otherwise empty."""
        self.finish_reason: Literal["stop", "length", "error"] | None = None
        """With `stop` the last token is a stop token, and with `error` it is `NON_FINITE_LOGITS`."""


EmitOutputs = Callable[[list[SequenceOutput]], object]


class EngineLoop:
    """`run` has a thread to itself. Other threads call only `submit_sequences`, `cancel_sequences` and `stop`."""

    def __init__(self, runner: ModelRunner, clock: Callable[[], float] = time.monotonic) -> None:
        self.step_started_at: float | None = None
        self.scheduler = Scheduler(runner.limits)
        self._runner, self._clock = runner, clock
        self._commands: SimpleQueue[tuple[Callable[[Sequence], None], list[Sequence]] | None] = SimpleQueue()
        self._has_new_foreground = False
        self._in_flight_step: tuple[list[Sequence], Callable[[], SamplerOutput]] | None = None
        self._buffered_outputs: dict[Sequence, SequenceOutput] = {}
        self._flushed_at = -FLUSH_INTERVAL_S

    def submit_sequences(self, sequences: list[Sequence]) -> None:
        self._commands.put((self.scheduler.add_sequence, sequences))
        self._has_new_foreground |= not sequences[0].is_background

    def cancel_sequences(self, sequences: list[Sequence]) -> None:
        self._commands.put((self._abort_sequence, sequences))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self, emit_outputs: EmitOutputs) -> None:
        """Calls `emit_outputs` on this thread, so it must not block."""
        while self.process_commands():
            self.step_started_at = self._clock()
            self.run_step(emit_outputs)
            self.step_started_at = None

    def process_commands(self) -> bool:
        """Blocks until there is work. Returns False after `stop`."""
        self._has_new_foreground = False
        while not self._commands.empty() or not (self.scheduler.sequences or self._in_flight_step):
            if (command := self._commands.get()) is None:
                return False
            action, sequences = command
            for sequence in sequences:
                action(sequence)
        return True

    def run_step(self, emit_outputs: EmitOutputs) -> None:
        batch = self.scheduler.schedule_step()
        is_executed = self._execute_batch(batch)
        self._collect_outputs(emit_outputs)
        if not is_executed:
            return
        self.scheduler.record_step(batch)
        self._in_flight_step = batch.sampled_sequences, self._runner.sample_tokens(batch)
        for sequence in batch.sampled_sequences:
            sequence.in_flight_count = 1
        if not self._runner.overlaps_steps:
            self._collect_outputs(emit_outputs)

    def _abort_sequence(self, sequence: Sequence) -> None:
        self.scheduler.finish_sequence(sequence)
        self._buffered_outputs.pop(sequence, None)

    def _execute_batch(self, batch: ScheduledBatch) -> bool:
        """Returns False if the batch is empty or was preempted. Only a batch of background work is preemptible."""
        if not batch.token_counts:
            return False
        is_preemptible = next(iter(batch.token_counts)).is_background  # Foreground sequences come first.
        try:
            self._runner.execute_model(batch, lambda: is_preemptible and self._has_new_foreground)
        except StepPreempted:
            return False
        return True

    def _collect_outputs(self, emit_outputs: EmitOutputs) -> None:
        """Waits for the step in flight, if there is one, and emits the outputs that are due."""
        if self._in_flight_step is None:
            return
        (sequences, wait_for_output), self._in_flight_step = self._in_flight_step, None
        due_outputs = self._append_tokens(sequences, wait_for_output())
        if self._buffered_outputs and (now := self._clock()) - self._flushed_at >= FLUSH_INTERVAL_S:
            due_outputs += self._buffered_outputs.values()
            self._buffered_outputs, self._flushed_at = {}, now
        if due_outputs:
            emit_outputs(due_outputs)

    def _append_tokens(self, sequences: list[Sequence], sampled: SamplerOutput) -> list[SequenceOutput]:
        """Buffers the tokens. Returns the outputs that cannot wait: a first or last token, or one under a grammar."""
        urgent_outputs, buffered_outputs, logprobs = [], self._buffered_outputs, sampled.logprobs
        for index, (sequence, token_id) in enumerate(zip(sequences, sampled.token_ids, strict=True)):
            sequence.in_flight_count = 0
            if sequence.is_finished:
                continue
            if (output := buffered_outputs.get(sequence)) is None:
                output = buffered_outputs[sequence] = SequenceOutput(sequence)
            sequence.token_ids.append(token_id)
            output.token_ids.append(token_id)
            if index in logprobs:
                output.logprobs.append(logprobs[index])
            params, output_count = sequence.sampling_params, len(sequence.token_ids) - sequence.prompt_length
            if token_id == NON_FINITE_LOGITS:
                output.finish_reason = "error"
            elif token_id in params.stop_token_ids:
                output.finish_reason = "stop"
            elif output_count >= params.max_tokens:
                output.finish_reason = "length"
            elif output_count > 1 and sequence.wait_for_token_mask is None:
                continue
            if output.finish_reason:
                self.scheduler.finish_sequence(sequence)
            urgent_outputs.append(buffered_outputs.pop(sequence))
        return urgent_outputs
