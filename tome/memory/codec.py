"""Storage formats of keys and values: floats, or integer codes with a per-column offset and scale."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float, Num

from tome.errors import TomeError

Precision = Literal["float32", "bfloat16"]
KeyFormat = Literal["float32", "bfloat16", "int8"]
VectorFormat = Literal["float32", "bfloat16", "int8", "int4"]

Vectors = Float[np.ndarray, "rows width"]
StoredVectors = Num[np.ndarray, "rows stored_width"]

_CODE_RANGES = {"int8": (-127, 127), "int4": (0, 15)}


@dataclass(frozen=True)
class Codec:
    """Affine quantization: a vector is `offset + scale * code`.

    All rows share `offset` and `scale`, so search runs directly on the codes. In `int4`, byte `i` packs column `i` in
    its low bits and column `i + width // 2` in its high bits.
    """

    format: VectorFormat
    width: int
    offset: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()

    @classmethod
    def from_sample(cls, format: VectorFormat, sample: Vectors) -> "Codec":
        """Returns the codec whose column ranges minimize the squared error on `sample`. It may clip outliers."""
        width = sample.shape[1]
        if format not in _CODE_RANGES:
            return cls(format, width)
        if format == "int4" and width % 2:
            raise TomeError(f"The format int4 requires an even vector width; got {width}.")
        min_code, max_code = _CODE_RANGES[format]
        mean, low, high = sample.mean(0), sample.min(0), sample.max(0)
        candidates, errors = [], []
        for range_fraction in np.linspace(1, 0.85 if format == "int8" else 0.3, 8, dtype=np.float32):
            scale = range_fraction * np.where(high > low, high - low, 1) / (max_code - min_code)
            offset = mean + range_fraction * (low - mean) - min_code * scale
            codes = np.clip(np.rint((sample - offset) / scale), min_code, max_code)
            candidates.append((offset, scale))
            errors.append(np.square(offset + scale * codes - sample).sum(0))
        offset, scale = np.array(candidates)[np.argmin(errors, axis=0), :, np.arange(width)].T.tolist()
        return cls(format, width, tuple(offset), tuple(scale))

    @property
    def empty_array(self) -> StoredVectors:
        """An array of zero rows with the stored dtype and width."""
        if self.format == "bfloat16":
            import ml_dtypes  # noqa: F401  (registers the dtype; slow to import, and most commands read no vector)
        if self.format == "int4":
            return np.zeros((0, self.width // 2), np.uint8)
        return np.zeros((0, self.width), self.format)

    @property
    def row_bytes(self) -> int:
        return self.empty_array.shape[1] * self.empty_array.itemsize

    def encode_vectors(self, vectors: Vectors) -> StoredVectors:
        if self.format not in _CODE_RANGES:
            return vectors.astype(self.empty_array.dtype, copy=False)
        codes = (vectors - np.array(self.offset, np.float32)) / np.array(self.scale, np.float32)
        codes = np.clip(np.rint(codes, out=codes), *_CODE_RANGES[self.format], out=codes).astype(self.empty_array.dtype)
        return codes[:, : self.width // 2] | codes[:, self.width // 2 :] << 4 if self.format == "int4" else codes

    def decode_vectors(self, stored: StoredVectors) -> Vectors:
        """Decodes `stored` to float32. Encoding the result reproduces `stored` exactly."""
        if self.format not in _CODE_RANGES:
            return stored.astype(np.float32, copy=False)
        codes = np.concatenate([stored & 15, stored >> 4], axis=1) if self.format == "int4" else stored
        return np.array(self.offset, np.float32) + np.array(self.scale, np.float32) * codes
