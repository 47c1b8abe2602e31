"""AdamW with a learning rate schedule of linear warmup and linear decay."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from tome.config import NonNegativeFloat, NonNegativeInt, Probability
from tome.errors import TomeError
from tome.types import Weights


@dataclass(frozen=True)
class Optimizer:
    learning_rate: NonNegativeFloat = 1e-4  # peak value
    warmup_steps: NonNegativeInt = 1000  # of linear warmup, after which the rate decays linearly to 0
    beta1: Probability = 0.9  # decay rate of Adam's first moment
    beta2: Probability = 0.999  # decay rate of Adam's second moment
    epsilon: NonNegativeFloat = 1e-6  # added to Adam's denominator
    weight_decay: NonNegativeFloat = 0.01  # applies to matrices, not to biases and norm scales
    clip_norm: NonNegativeFloat = 1.0  # maximum global gradient norm, before Adam's rescaling; 0 disables clipping
    # Learning rate multipliers by substring of a weight's path. The longest match applies, and 0 freezes the weight.
    factors: dict[str, NonNegativeFloat] = field(default_factory=dict)

    def get_rate_factor(self, path: str) -> float:
        return self.factors[max(keys, key=len)] if (keys := [key for key in self.factors if key in path]) else 1.0

    def select_trainable_weights(self, weights: Weights) -> Weights:
        """Returns the `weights` with a nonzero factor. Frozen weights need no gradient and no optimizer state."""
        return {path: weight for path, weight in weights.items() if self.get_rate_factor(path)}

    def validate_factors(self, weights: Weights) -> None:
        if unused := [key for key in self.factors if not any(key in path for path in weights)]:
            raise TomeError(f"Optimizer.factors: no weight has '{unused[0]}' in its path (example: '{max(weights)}').")
        if not self.select_trainable_weights(weights):
            raise TomeError(f"Optimizer.factors {self.factors} freezes every weight; at least one must be trainable.")

    def compute_learning_rate(self, step: Int[Array, ""] | int, total_steps: int) -> Float[Array, ""]:
        """Returns the rate of the update after `step` completed steps. It is nonzero for the first and last update."""
        warmup = (step + 1) / max(self.warmup_steps, 1)
        decay = (total_steps - step) / max(total_steps - self.warmup_steps, 1)
        return self.learning_rate * jnp.minimum(1, warmup) * jnp.minimum(1, decay)

    def build_transformation(self) -> optax.GradientTransformation:
        """Returns the transformation from gradients to update directions, before scaling by the learning rate."""
        return optax.chain(
            optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity(),
            optax.scale_by_adam(self.beta1, self.beta2, self.epsilon),
            optax.add_decayed_weights(self.weight_decay, lambda weights: {k: w.ndim > 1 for k, w in weights.items()}),
        )
