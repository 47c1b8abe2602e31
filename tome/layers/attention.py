"""Self-attention over padded passages, in plain JAX or with a fused kernel if the device and shapes support one."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from tome.layers.dense import contract_arrays
from tome.search.chunks import pad_to_multiple
from tome.search.devices import DeviceInfo, get_first_device, is_recent_tpu
from tome.types import AnyArray

Projected = Float[Array, "batch tokens 3 heads head"]  # queries, keys and values
Attended = Float[Array, "batch tokens heads head"]
Heads = Float[Array, "batch heads _ head"]
Scores = Float[Array, "batch heads queries keys"]
Lengths = Int[AnyArray, "batch"]
Dropout = Callable[[Array], Array]

_TPU_TILE = 128  # every block dimension of the splash kernel is a multiple of this


def compute_self_attention(
    projected: Projected, length: Lengths, dropout: Dropout | None, radius: int | None = None
) -> Attended:
    """Attends to the first `length` tokens of each passage, or to those at most `radius` positions from the query.

    The output at padding positions is unspecified.
    """
    batch_size, token_count, _, _, head_width = projected.shape
    if radius is not None and radius >= token_count - 1:
        radius = None
    mesh = jax.typeof(projected).sharding.mesh
    backend = choose_backend(projected.dtype, token_count, head_width, dropout is not None, get_first_device(mesh))
    if backend == "cudnn" and radius is None:  # cuDNN's sliding window is causal only
        return attend_with_cudnn(projected, length)
    # The splash kernel is mapped over the mesh, which must therefore be known and divide the batch.
    if backend == "splash" and mesh.are_all_axes_auto and batch_size % mesh.size == 0:
        return attend_with_splash(projected, length, radius)
    return attend_with_xla(projected, length, dropout, radius)


def choose_backend(
    dtype: DTypeLike, token_count: int, head_width: int, has_dropout: bool, device: DeviceInfo
) -> Literal["xla", "cudnn", "splash"]:
    if has_dropout or dtype != jnp.bfloat16 or head_width > 128:
        return "xla"
    if is_recent_tpu(device) and token_count > _TPU_TILE // 2:  # a shorter sequence would be mostly padding
        return "splash"
    return "cudnn" if device.compute_capability >= 8 and head_width % 8 == 0 and token_count % 2 == 0 else "xla"


def attend_with_xla(
    projected: Projected, length: Lengths, dropout: Dropout | None = None, radius: int | None = None
) -> Attended:
    # Splitting before transposing makes the gradient's copy three times as fast on a CPU.
    queries, keys, values = (part[:, :, 0].transpose(0, 2, 1, 3) for part in jnp.split(projected, 3, axis=2))
    index = jnp.arange(keys.shape[2])
    mask = index < length[:, None, None, None]
    if radius is not None:
        mask &= jnp.abs(index[:, None] - index) <= radius
    return attend_with_mask(queries, keys, values, mask, dropout)


def attend_with_mask(
    queries: Heads, keys: Heads, values: Heads, mask: Bool[Array, "#batch 1 #tokens keys"], dropout: Dropout | None
) -> Attended:
    # Heads precede tokens, which is twice as fast on a CPU.
    queries, keys, values, bias = _apply_optimization_barrier(queries, keys, values, jnp.where(mask, 0, -1e30))
    scores = contract_arrays("bhqd,bhkd->bhqk", queries, keys)
    weights = _compute_softmax(scores, bias, keys.shape[-1] ** -0.5, values.dtype)
    attended = contract_arrays("bhqk,bhkd->bhqd", dropout(weights) if dropout else weights, values, values.dtype)
    return _apply_optimization_barrier(attended)[0].transpose(0, 2, 1, 3)


def _apply_optimization_barrier(*arrays: Array) -> list[Array]:
    """The identity, which hides from XLA how `arrays` were computed, and their cotangents.

    On a CPU, XLA would fold a transpose into the adjacent product and then compute that in float32. It would also share
    one broadcast of the bias among all layers, and store it at the size of the scores.
    """
    flattened = jax.lax.optimization_barrier([array.reshape(-1, *array.shape[2:]) for array in arrays])
    return [flat.reshape(array.shape) for flat, array in zip(flattened, arrays, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _compute_softmax(scores: Scores, bias: Float[Array, "..."], scale: float, dtype: DTypeLike) -> Scores:
    """Returns `softmax(scale * scores + bias)` in `dtype`. The gradient stores only this output, not float32 arrays."""
    return jax.nn.softmax(scale * scores + bias).astype(dtype)


def _compute_softmax_backward(scale: float, _: DTypeLike, weights: Scores, cotangent: Scores) -> tuple[Scores, None]:
    products = weights.astype(jnp.float32) * cotangent
    return scale * (products - weights * products.sum(-1, keepdims=True)), None


_compute_softmax.defvjp(lambda *inputs: (_compute_softmax(*inputs),) * 2, _compute_softmax_backward)


def attend_with_cudnn(projected: Projected, length: Lengths) -> Attended:
    queries, keys, values = jnp.moveaxis(projected, 2, 0)
    return jax.nn.dot_product_attention(
        queries, keys, values, query_seq_lengths=length, key_value_seq_lengths=length, implementation="cudnn"
    )


def attend_with_splash(projected: Projected, length: Lengths, radius: int | None = None) -> Attended:
    """Runs JAX's TPU kernel under `shard_map` on the mesh of `projected`, because XLA cannot partition a kernel."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, token_count, _, head_count, head_width = projected.shape
    padded_length = token_count + -token_count % _TPU_TILE
    block = max(size for size in range(_TPU_TILE, 513, _TPU_TILE) if padded_length % size == 0)
    sizes = kernels.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True)
    shape = (padded_length, padded_length)
    head_mask = kernels.FullMask(shape) if radius is None else kernels.LocalMask(shape, (radius, radius), offset=0)
    mask = kernels.MultiHeadMask([head_mask] * head_count)

    def attend_to_passage(projected: Float[Array, "tokens 3 heads head"], length: Int[AnyArray, ""]) -> Array:
        # A narrow head occupies a full tile in memory and in the matrix unit regardless, so its padding is free.
        padded = pad_to_multiple(pad_to_multiple(projected, _TPU_TILE), _TPU_TILE, axis=3)
        queries, keys, values = padded.transpose(1, 2, 0, 3)
        segments = jnp.ones(padded_length, jnp.int32), (jnp.arange(padded_length) < length).astype(jnp.int32)
        kernel = kernels.make_splash_mha_single_device(mask, block_sizes=sizes)
        attended = kernel(queries * head_width**-0.5, keys, values, kernels.SegmentIds(*segments))
        return attended[:, :token_count, :head_width].transpose(1, 0, 2)

    mesh = jax.typeof(projected).sharding.mesh
    spec, attend_to_shard = PartitionSpec(mesh.axis_names), jax.vmap(attend_to_passage)
    return jax.shard_map(attend_to_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(projected, length)
