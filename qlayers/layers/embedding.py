"""Tables of amplitudes and phases."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from qlayers import _torch
from qlayers.functional import sets
from qlayers.functional.kets import Weights, superpose_sets
from qlayers.functional.mixing import Window, checked_weighing, checked_window, pooled
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import Device, shortest_row
from qlayers.layers.read_only import value_of
from qlayers.ops.embedding.embedding import EMBEDDING, NO_PADDING, without_padding
from qlayers.ops.embedding.embedding_bag import EMBEDDING_BAG
from qlayers.ops.embedding.unique_ids import distinct
from qlayers.planning import lookups
from qlayers.planning.chain.bases import Kets
from qlayers.planning.chain.link import Link
from qlayers.planning.chain.views import Index
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.programs import run
from qlayers.runtime.tensors import is_readable
from qlayers.states import DensityMatrix, pure, tables
from qlayers.states.aliasing import Shared, keep

Layer = TypeVar("Layer", bound="_ComplexTable")
Vectors = Tensor | np.ndarray


def _as_tensor(vectors: np.ndarray) -> Tensor:
    if vectors.dtype.kind not in "fc":
        raise TypeError(f"vectors must be floating point or complex, got {vectors.dtype}; call .astype('float32')")
    # torch cannot share an array that is read-only, reversed or of the other byte order.
    return torch.from_numpy(np.array(vectors, vectors.dtype.newbyteorder("="), order="C"))


def _tiny_phases(like: Tensor) -> Tensor:
    """Random phases of the size of a rounding error. They depend on no seed, and leave torch's generator alone."""
    precision = torch.promote_types(like.dtype, torch.float32)
    size = max(torch.finfo(precision).eps, torch.finfo(like.dtype).tiny)
    phases = torch.empty(like.shape, dtype=precision, device="cpu")
    return phases.uniform_(-size, size, generator=torch.Generator("cpu").manual_seed(0)).to(like)


def _rows_to_gather(ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows to take with torch's own look-up, which makes the sparse gradients, and each id's place among them."""
    if mask is not None and ids.numel() > 0:
        # Masked ids become one that counts: SparseAdam moves every row that is listed, even with a zero gradient.
        ids = torch.where(mask, ids, (ids * mask).max())
    # Counting the distinct rows would sync a GPU, and give a tracer or vmap a size that depends on values.
    if is_readable(ids):
        return ids.unique(return_inverse=True)
    return ids.flatten(), torch.arange(ids.numel(), device=ids.device).view(ids.shape)


def checked_ids(ids: Tensor, table: Tensor) -> Tensor:
    if checks.tensor("ids", ids).dtype is not torch.int64:
        if ids.dtype is not torch.int32:
            raise TypeError(f"ids must be torch.int64 or torch.int32, got {ids.dtype}; call .long() on token ids")
        ids = ids.long()
    if not (ids.is_cpu and table.is_cpu):
        checks.same_device("ids", ids, "the layer", table)
    return ids


def _checked_tokens(ids: Tensor, weights: Weights, table: Tensor, offsets: Tensor | None) -> Tensor:
    ids = checked_ids(ids, table)
    if ids.ndim == 0:
        raise ValueError("ids must have the shape [..., L], got a scalar; add the missing axis")
    if weights is None or ids.ndim > 1 or offsets is not None:
        return ids
    if isinstance(weights, Tensor) and not (weights.is_floating_point() or weights.dtype is torch.bool):
        raise TypeError(
            "integers beside one-dimensional ids look like the offsets of nn.EmbeddingBag, but the second argument "
            "is the weights; pass offsets= as a keyword, or call .float() on weights that are counts"
        )
    return ids


class _ComplexTable(Learned):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = num_embeddings = checks.size("num_embeddings", num_embeddings)
        self.embedding_dim = embedding_dim = checks.size("embedding_dim", embedding_dim)
        padding_idx = None if padding_idx is None else checks.integer("padding_idx", padding_idx)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx must be a row of the table, 0 to {num_embeddings - 1}, got {padding_idx}")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.sparse = sparse
        shape, dtype = (num_embeddings, embedding_dim), checks.parameter_dtype(dtype)
        self.amplitude = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.phase = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start amplitudes at N(0, 0.02²) and phases at N(0, 0.1²). Larger amplitudes learn much more slowly.

        Phases of zero would never move in a net of overlaps, whose loss stays the same if all of them change sign.
        """
        nn.init.normal_(self.amplitude, std=0.02)
        nn.init.normal_(self.phase, std=0.1)
        if self.padding_idx is not None:
            nn.init.zeros_(self.amplitude[self.padding_idx])
            nn.init.zeros_(self.phase[self.padding_idx])

    @classmethod
    def from_pretrained(
        cls: type[Layer], vectors: Vectors, freeze: bool = True, padding_idx: int | None = None, **options: Any
    ) -> Layer:
        """Start from a copy of word vectors `[V, D]`, a tensor or a NumPy array, so that each id gives its own row.

        Real vectors become the amplitudes, signs kept; complex ones give their moduli and angles. A phase that would be
        zero is a random number of the size of a rounding error instead, because exact zeros may get no gradient.
        `freeze` freezes the amplitudes alone. The row of `padding_idx` becomes zero. Unless `dtype=` is given, a
        tensor keeps its precision, and an array gets torch's default.

        Example:
            >>> ComplexEmbedding.from_pretrained(np.array([[1, 2j]])).phase[0, 1].detach()
            tensor(1.5708)
        """
        dtype, device = checks.parameter_dtype(options.pop("dtype", None)), options.pop("device", None)
        if isinstance(vectors, np.ndarray):
            vectors, dtype = _as_tensor(vectors), dtype or torch.get_default_dtype()
        elif not isinstance(vectors, Tensor):
            raise TypeError(
                f"vectors must be a tensor or a NumPy array, got {type(vectors).__name__}; "
                "pass the .vectors of gensim's KeyedVectors, or the .weight of an nn.Embedding"
            )
        if checks.numbers("vectors", vectors, "[V, D]", 2).ndim != 2:
            raise ValueError(f"vectors must have the shape [V, D], got {list(vectors.shape)}; give one word a row")
        vectors, dtype = vectors.detach(), dtype or vectors.dtype.to_real()
        layer = cls(vectors.shape[0], vectors.shape[1], padding_idx, device="meta", dtype=dtype, **options)
        if vectors.is_complex():
            vectors = pure.as_complex(vectors)
        starts = (vectors.abs(), vectors.angle()) if vectors.is_complex() else (vectors, torch.zeros_like(vectors))
        amplitude, phase = [x.to(device, dtype, copy=True, memory_format=torch.contiguous_format) for x in starts]
        phase = torch.where(phase == 0, _tiny_phases(phase), phase)
        if layer.padding_idx is not None:
            amplitude[layer.padding_idx] = phase[layer.padding_idx] = 0
        layer.amplitude, layer.phase = nn.Parameter(amplitude, requires_grad=not freeze), nn.Parameter(phase)
        return layer

    def _tables(self) -> list[Tensor]:
        """The amplitudes and the phases. Users may have replaced either, so they are checked."""
        amplitude, phase = value_of(self.amplitude), value_of(self.phase)
        if (phase.shape, phase.dtype, phase.device) != (amplitude.shape, amplitude.dtype, amplitude.device):
            checks.same_device("phase", phase, "amplitude", amplitude)
            raise ValueError(
                f"amplitude ({list(amplitude.shape)}, {amplitude.dtype}) and phase ({list(phase.shape)}, "
                f"{phase.dtype}) must be tables [V, D] of one shape and dtype; replace them together"
            )
        if amplitude.ndim != 2 or not amplitude.is_floating_point():
            raise ValueError(f"amplitude must be a real table [V, D], got {amplitude.dtype} {list(amplitude.shape)}")
        return [amplitude, phase]

    def _operands(self, held: list[Tensor], ids: Tensor, mask: Tensor | None) -> tuple[list[Tensor], Tensor, Any, int]:
        """The tables, the row of them that each token reads, the mask, and the row that stands for padding."""
        padding = NO_PADDING if self.padding_idx is None else self.padding_idx
        # DDP accepts sparse gradients from torch's own two classes alone.
        if not (self.sparse and torch.is_grad_enabled()) or _torch.may_be_inside_ddp():
            return held, ids, mask, padding
        mask = without_padding(ids, mask, padding)
        rows, places = _rows_to_gather(ids, mask)
        return [nn.functional.embedding(rows, table, sparse=True) for table in held], places, mask, NO_PADDING

    def _kets(self, held: list[Tensor], ids: Tensor, mask: Tensor | None) -> Tensor:
        """The kets of ids whose range has been checked. Padding gives the zero ket."""
        (amplitude, phase), ids, mask, padding = self._operands(held, ids, mask)
        return run(EMBEDDING, amplitude, phase, None, ids, None, mask, padding, shortest_row(self, amplitude))

    def _distinct_kets(self, held: list[Tensor], ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The kets `[U, D]` of the distinct ids that count, and each token's place among them."""
        padding = NO_PADDING if self.padding_idx is None else self.padding_idx
        rows, places, padded = distinct(ids, mask, padding, held[0].shape[0])
        return self._kets(held, rows, rows >= 0 if padded else None), places

    def _whole_table(self) -> DensityMatrix:
        held = self._tables()
        return tables.table_of(self._kets(held, torch.arange(held[0].shape[0], device=held[0].device), None))

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}{', sparse=True' if self.sparse else ''}"


class ComplexEmbedding(_ComplexTable):
    """Look ids `[...]` up as kets `[..., D]`: amplitude[id] · exp(i · phase[id]).

    Args:
        num_embeddings: V, the number of rows in the parameters `.amplitude` and `.phase`, both `[V, D]`.
        embedding_dim: D.
        padding_idx: an id that always gives the zero ket, which carries no weight, and gets no gradient.
        sparse: give the tables sparse gradients, as `nn.Embedding` does. Inside `DistributedDataParallel` they
            are dense.

    Example:
        >>> kets = ComplexEmbedding(100, 8, padding_idx=0)(torch.tensor([[5, 7, 0]]))
        >>> kets.shape, kets.dtype, bool(kets[0, 2].any())
        (torch.Size([1, 3, 8]), torch.complex64, False)
    """

    @entry
    def forward(self, ids: Tensor) -> Tensor:
        table = self._if_frozen(self.padding_idx, self._whole_table)
        held = self._tables() if table is None else [*table.tensors]
        ids = checked_ids(ids, held[0])
        checks.forbid_outside(ids, None, held[0].shape[0])
        return self._kets(held, ids, None) if table is None else tables.look_up(table, ids)


class _PoolingTable(_ComplexTable):
    """A table whose ids may be flat, with `offsets` that say where each set starts."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        include_last_offset: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse, device=device, dtype=dtype)
        self.include_last_offset = include_last_offset

    def _without_last_offset(self, ids: Tensor, mask: Tensor | None, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Turn offsets `[B + 1]` into the starts `[B]`, and a mask that leaves out the tokens after the last set."""
        if sets.is_jagged(ids):
            raise ValueError("offsets cannot be given beside jagged ids, which have their own")
        offsets = sets.checked_offsets(offsets, "ids", checks.tensor("ids", ids).shape, ids)[0]
        if offsets.shape[0] == 0:
            raise ValueError("with include_last_offset=True, offsets must be [B + 1] and end where the last set ends")
        inside = torch.arange(ids.shape[0], device=ids.device) < offsets[-1]
        mask = checks.mask(mask, ids.shape, ids)
        return inside if mask is None else mask & inside, offsets[:-1]

    def extra_repr(self) -> str:
        return super().extra_repr() + (", include_last_offset=True" if self.include_last_offset else "")


class ComplexEmbeddingBag(_PoolingTable):
    """Look ids `[..., L]` up and superpose them into one unit ket `[..., D]`, with no `[..., L, D]` in between.

    It computes `superpose(amplitude[ids], phase[ids], weights, mask)` and takes the arguments of `ComplexEmbedding`.
    Ids may also be flat, with the keyword `offsets` of `functional.mix`, or a jagged nested tensor.

    Args:
        include_last_offset: as for `nn.EmbeddingBag`, `offsets` is `[B + 1]`, and ends where the last set ends.

    Example:
        >>> bag = ComplexEmbeddingBag(100, 8, padding_idx=0)
        >>> bag(torch.tensor([[5, 7, 0]]), weights="norm").shape
        torch.Size([1, 8])
    """

    @entry
    def forward(
        self, ids: Tensor, weights: Weights = None, mask: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Tensor:
        if offsets is not None and self.include_last_offset:
            mask, offsets = self._without_last_offset(ids, mask, offsets)
        if sets.is_jagged(ids):
            offsets, ids, weights, mask = sets.unjagged(offsets, ids=ids, weights=weights, mask=mask)
        held = self._tables()
        ids = _checked_tokens(ids, weights, held[0], offsets)
        checked, weighting = checks.weights(weights, ids.shape, held[0], "given")
        mask = checks.mask(mask, ids.shape, ids)
        checks.forbid_outside(ids, mask, held[0].shape[0])
        if offsets is not None:
            offsets = sets.checked_offsets(offsets, "ids", ids.shape, ids)[0]
            return superpose_sets(*self._distinct_kets(held, ids, mask), checked, weighting, offsets)
        (amplitude, phase), ids, mask, padding = self._operands(held, ids, mask)
        shortest = shortest_row(self, amplitude)
        return run(EMBEDDING_BAG, amplitude, phase, ids, checked, mask, weighting, padding, shortest)


class ComplexEmbeddingMixture(_PoolingTable):
    """Look ids `[..., L]` up and mix them into a `DensityMatrix` `[..., D, D]`.

    This is faster than a separate embedding and mixture, because each distinct word of a batch is measured only once.

    `forward(ids, weights, mask, offsets=...)` is `mix(ComplexEmbedding(ids), weights, mask, window, offsets=...)`. The
    other arguments, the parameters and the state dict are those of `ComplexEmbedding`.

    Args:
        window: n for one mixture of n tokens at each position, `[..., L, D, D]`, or W lengths for `[..., L, W, D, D]`.
        include_last_offset: as for `nn.EmbeddingBag`, `offsets` is `[B + 1]`, and ends where the last set ends.

    Example:
        >>> ComplexEmbeddingMixture(100, 8, padding_idx=0)(torch.tensor([[5, 7, 5, 0]])).shape
        torch.Size([1, 8, 8])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        window: Window = None,
        sparse: bool = False,
        include_last_offset: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            sparse=sparse,
            include_last_offset=include_last_offset,
            device=device,
            dtype=dtype,
        )
        self.window = None if window is None else checked_window(window)

    @entry
    def forward(
        self, ids: Tensor, weights: Weights = None, mask: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> DensityMatrix:
        if offsets is not None and self.include_last_offset:
            mask, offsets = self._without_last_offset(ids, mask, offsets)
        if sets.is_jagged(ids):
            offsets, ids, weights, mask = sets.unjagged(offsets, ids=ids, weights=weights, mask=mask)
        table = self._if_frozen(self.padding_idx, self._whole_table)
        held = self._tables() if table is None else [*table.tensors]
        ids = _checked_tokens(ids, weights, held[0], offsets)
        checked, weighting = None, "trace"
        if weights is not None or mask is not None:
            checked, mask, weighting = checked_weighing(weights, mask, ids.shape, held[0])
            ids, mask = (ids, None) if mask is None else torch.broadcast_tensors(ids, mask)
        checks.forbid_outside(ids, mask, held[0].shape[0])
        shared: Shared = []
        if table is not None:
            tokens: Link = Index(table._chain, keep(ids, shared) if mask is None else torch.where(mask, ids, -1), True)
        elif lookups.distinct_ids_pay(ids, held[0].shape[1]):
            kets, places = self._distinct_kets(held, ids, mask)
            tokens = Index(Kets(kets, None, 1), places, True)
        else:
            tokens = Kets(self._kets(held, ids, mask), None, 1)
        return pooled(tokens, shared, (checked, None, weighting), self.window, offsets, table)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.window is None else f", window={self.window}")
