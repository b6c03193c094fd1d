"""Tables of amplitudes and phases."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qlayers import _torch
from qlayers.functional.kets import Weights
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import shortest_row
from qlayers.ops.bag import BAG
from qlayers.ops.embedding import EMBEDDING
from qlayers.runtime import checks
from qlayers.runtime.autograd import run
from qlayers.runtime.tensors import runs_eagerly

Table = TypeVar("Table", bound="_ComplexTable")


class _ComplexTable(Learned):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: torch.device | str | None = None,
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
        """Start amplitudes at N(0, 0.02²) and phases at zero. Larger starts learn much more slowly."""
        nn.init.normal_(self.amplitude, std=0.02)
        nn.init.zeros_(self.phase)
        if self.padding_idx is not None:
            nn.init.zeros_(self.amplitude[self.padding_idx])

    @classmethod
    def from_pretrained(
        cls: type[Table], vectors: Tensor, freeze: bool = True, padding_idx: int | None = None, **options: Any
    ) -> Table:
        """Start from a copy of real word vectors `[V, D]`, signs kept, with zero phases.

        `freeze` freezes the amplitudes alone. The row of `padding_idx` becomes zero.
        """
        if checks.numbers("vectors", vectors, "[V, D]", 2, real=True).ndim != 2:
            raise ValueError(f"vectors must have the shape [V, D], got {list(vectors.shape)}; give one word a row")
        layer = cls(vectors.shape[0], vectors.shape[1], padding_idx, device="meta", dtype=vectors.dtype, **options)
        amplitude = vectors.detach().clone(memory_format=torch.contiguous_format)
        if layer.padding_idx is not None:
            amplitude[layer.padding_idx] = 0
        layer.amplitude = nn.Parameter(amplitude, requires_grad=not freeze)
        layer.phase = nn.Parameter(torch.zeros_like(amplitude))
        return layer

    def _checked_ids(self, ids: Tensor) -> Tensor:
        if checks.tensor("ids", ids).dtype not in (torch.int64, torch.int32):
            raise TypeError(f"ids must be torch.int64 or torch.int32, got {ids.dtype}; call .long() on token ids")
        checks.same_device("ids", ids, "the layer", self.amplitude)
        return ids.long()

    def _operands(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The tables, the row of them that each id reads, and the mask, which leaves padding out."""
        amplitude: Tensor = self.amplitude
        phase: Tensor = self.phase
        if phase.shape != amplitude.shape or phase.ndim != 2 or phase.dtype != amplitude.dtype:
            raise ValueError(
                f"amplitude ({list(amplitude.shape)}, {amplitude.dtype}) and phase ({list(phase.shape)}, "
                f"{phase.dtype}) must be tables [V, D] of one shape and dtype; replace them together"
            )
        checks.numbers("amplitude", amplitude, "[V, D]", 2, real=True)
        checks.same_device("phase", phase, "amplitude", amplitude)
        outside = (ids < 0) | (ids >= amplitude.shape[0])
        checks.forbid(
            outside if mask is None else outside & mask,
            f"ids must be at least 0 and below num_embeddings, {self.num_embeddings}; "
            "make the table as large as the vocabulary",
            IndexError,
        )
        if self.padding_idx is not None:
            mask = ids != self.padding_idx if mask is None else mask & (ids != self.padding_idx)
        # DDP accepts sparse gradients from torch's own two classes alone.
        if self.sparse and torch.is_grad_enabled() and not _torch.may_be_inside_ddp():
            return *self._gather(ids, mask), mask
        return amplitude, phase, ids, mask

    def _gather(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Take rows by torch's own look-up, which makes the sparse gradients, and give each id's place among them."""
        if mask is not None and ids.numel() > 0:
            # Masked ids become one that counts: SparseAdam moves every row that is listed, even with a zero gradient.
            ids = torch.where(mask, ids, (ids * mask).max())
        # Counting the distinct rows would sync a GPU, and give a tracer or vmap a size that depends on values.
        if ids.is_cpu and runs_eagerly(ids):
            rows, places = ids.unique(return_inverse=True)
        else:
            rows, places = ids.flatten(), torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        amplitude, phase = [nn.functional.embedding(rows, table, sparse=True) for table in (self.amplitude, self.phase)]
        return amplitude, phase, places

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

    def forward(self, ids: Tensor) -> Tensor:
        return run(EMBEDDING, *self._operands(self._checked_ids(ids), None), shortest_row(self, self.amplitude))


class ComplexEmbeddingBag(_ComplexTable):
    """Look ids `[..., L]` up and superpose them into one unit ket `[..., D]`, with no `[..., L, D]` in between.

    It computes `superpose(amplitude[ids], phase[ids], weights, mask)` and takes the arguments of `ComplexEmbedding`.

    Example:
        >>> bag = ComplexEmbeddingBag(100, 8, padding_idx=0)
        >>> bag(torch.tensor([[5, 7, 0]]), weights="norm").shape
        torch.Size([1, 8])
    """

    def forward(self, ids: Tensor, weights: Weights = None, mask: Tensor | None = None) -> Tensor:
        ids = self._checked_ids(ids)
        if ids.ndim == 0:
            raise ValueError("ids must have the shape [..., L], got a scalar; add the missing axis")
        if ids.ndim == 1 and isinstance(weights, Tensor) and weights.dtype in (torch.int64, torch.int32):
            raise TypeError(
                "integers beside one-dimensional ids look like the offsets of nn.EmbeddingBag, but the second argument "
                "is the weights; pad the bags into ids [B, L], or call .float() on weights that are counts"
            )
        checked, weighting = checks.weights(weights, ids.shape, self.amplitude, "given")
        amplitude, phase, ids, mask = self._operands(ids, checks.mask(mask, ids.shape, ids))
        return run(BAG, amplitude, phase, ids, checked, mask, weighting, shortest_row(self, self.amplitude))
