"""Estimates of a traced program's FLOPs, activation bytes and communication, counted from its jaxpr."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

# Bytes that each of n devices sends per byte of its input, under a ring algorithm.
_SENT_BYTES_RATIOS: dict[str, Callable[[int], float]] = {
    "all_gather": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "psum": lambda n: 2 * (n - 1) / n,
}


class Costs(NamedTuple):
    """Per-device costs. Operations that the compiler partitions are assumed to divide evenly among the devices."""

    flops: float = 0.0  # of matrix products
    product_bytes: float = 0.0  # of their results; a product in a loop counts once
    sent_bytes: float = 0.0  # by explicit collectives


def estimate_costs(device_count: int, function: Callable[..., Any], *shapes: Any) -> Costs:
    """Estimates the costs of `function(*shapes)` after dead code elimination, which removes unweighted losses."""
    jaxpr = jax.make_jaxpr(function)(*shapes).jaxpr
    return _sum_costs(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], device_count, 1 / device_count)


def estimate_sent_bytes(collective: str, input_bytes: float, device_count: int) -> float:
    return _SENT_BYTES_RATIOS[collective](device_count) * input_bytes


def count_bytes(arrays: Any) -> int:
    """Returns the total size in bytes of the leaves of the pytree `arrays`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def _sum_costs(jaxpr: core.Jaxpr, device_count: int, fraction: float) -> Costs:
    """Sums the costs of the equations of `jaxpr`. Each device executes `fraction` of its matrix products."""
    terms = [Costs()]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inputs, outputs = ([variable.aval for variable in side] for side in (equation.invars, equation.outvars))
        if name == "dot_general":
            contracted_size = math.prod(inputs[0].shape[axis] for axis in params["dimension_numbers"][0][0])  # type: ignore[attr-defined]
            terms.append(Costs(2 * contracted_size * outputs[0].size * fraction, count_bytes(outputs) * fraction))  # type: ignore[attr-defined]
        elif name in _SENT_BYTES_RATIOS:
            terms.append(Costs(sent_bytes=estimate_sent_bytes(name, count_bytes(inputs), device_count)))
        body_fraction, trip_count = 1 if name == "shard_map" else fraction, params["length"] if name == "scan" else 1
        bodies = [_sum_costs(body, device_count, body_fraction) for body in core.jaxprs_in_params(params)]
        for flops, product_bytes, sent_bytes in [max(bodies)] if name == "cond" else bodies:
            terms.append(Costs(trip_count * flops, product_bytes, trip_count * sent_bytes))
    return Costs(*map(sum, zip(*terms, strict=True)))
