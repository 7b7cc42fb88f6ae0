"""The operations that a runner provides, and that each family's forward pass is written against."""

from typing import Any, Protocol

Activations = Any
"""One row for each token, in the runner's own array type."""


class StepOps(Protocol):
    """The operations of one step, bound to its tokens, positions, cache blocks and adapters.

    Weights are identified by their names in `Checkpoint`. A norm is an argument of the projection that reads it, so
    that a runner can fuse the two.
    """

    def embed_tokens(self) -> Activations:
        """Returns the initial residual stream."""

    def project(self, x: Activations, name: str, *, norm: str | None = None, gated: bool = False) -> Activations:
        """Applies the RMSNorm `norm`, then the linear layer `name` with each row's adapter.

        With `norm`, `x` is the residual stream. Without it, `x` may be overwritten. With `gated`, the result is
        SiLU of the output's first half, multiplied by its second half.
        """

    def project_and_add(self, x: Activations, name: str, residual: Activations) -> Activations:
        """Returns the residual stream plus `project(x, name)`. Both arguments may be overwritten."""

    def attend(self, qkv: Activations, layer: int) -> Activations:
        """Applies the query and key norms and rotary embedding, writes the cache, and returns causal attention."""

    def select_output_rows(self, attended: Activations, residual: Activations) -> tuple[Activations, Activations]:
        """Drops the rows whose logits are not needed. Later operations see only the remaining rows."""
