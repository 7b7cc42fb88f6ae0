"""The forward pass of Llama, which Mistral, Qwen2 and Qwen3 share."""

from submeter.engine.models.ops import Activations, StepOps


def compute_logits(ops: StepOps, num_layers: int) -> Activations:
    """Extends the key/value cache by the step's tokens, and returns the logits of its output rows."""
    residual = ops.embed_tokens()
    for layer in range(num_layers):
        qkv = ops.project(residual, f"{layer}.qkv_proj", norm=f"{layer}.attention_norm")
        attended = ops.attend(qkv, layer)
        if layer == num_layers - 1:  # The other rows were needed only for their keys and values.
            attended, residual = ops.select_output_rows(attended, residual)
        residual = ops.project_and_add(attended, f"{layer}.o_proj", residual)
        intermediate = ops.project(residual, f"{layer}.gate_up_proj", norm=f"{layer}.mlp_norm", gated=True)
        residual = ops.project_and_add(intermediate, f"{layer}.down_proj", residual)
    return ops.project(residual, "lm_head", norm="final_norm")
