"""What each update rule costs, apart from the forward and backward pass that they all share."""

from mlbench.workloads.causal_lm import CausalLMStep


class Optimizers(CausalLMStep):
    """Has no `output`: before the first update every rule gives the same logits."""
