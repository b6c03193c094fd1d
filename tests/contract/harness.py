"""Compare a function with its textbook form in double precision: outputs and gradients, row by row."""

import torch

TOLERANCE = 1e-5


def kets(*shape):
    return torch.randn(*shape, dtype=torch.complex64)


def hermitian(*shape):
    matrix = kets(*shape, shape[-1])
    return (matrix + matrix.mH) / 2


def ragged_mask(*shape):
    """A mask with holes whose first token counts, except that the last row of a batch is empty."""
    mask = torch.rand(shape) < 0.7
    mask[..., :1] = True
    if len(shape) > 1 and shape[0] > 1:
        mask[-1] = False
    return mask


def _differentiable(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _widened(value):
    return value.to(torch.complex128 if value.is_complex() else torch.float64) if _differentiable(value) else value


def evaluate(function, inputs, upstream=None, device="cpu"):
    """Return the output and the gradient of every floating-point input, and the upstream gradient that was used."""
    inputs = [x.detach().to(device).requires_grad_(_differentiable(x)) if torch.is_tensor(x) else x for x in inputs]
    output = function(*inputs)
    upstream = torch.randn(output.shape, dtype=output.dtype) if upstream is None else upstream
    leaves = [x for x in inputs if _differentiable(x)]
    gradients = torch.autograd.grad(output, leaves, upstream.to(output), materialize_grads=True)
    return [x.detach().cpu() for x in (output, *gradients)], upstream


def _row_norms(x):
    return torch.linalg.vector_norm(x.flatten(1) if x.ndim > 1 else x.reshape(1, x.numel()), dim=1)


def assert_rows_close(found, exact, plain=None, tolerance=TOLERANCE, label="output"):
    """Each batch row may err by the tolerance, or by three times plain torch's error where that is more."""
    assert found.shape == exact.shape, label
    assert found.is_complex() == exact.is_complex(), label
    size = _row_norms(exact)
    # A row that is zero in exact arithmetic, such as the gradient of a lone weight, has no size to compare with.
    allowed = tolerance * torch.where(size < 1e-12, 1, size)
    if plain is not None:
        allowed = torch.maximum(allowed, 3 * _row_norms(_widened(plain) - exact))
    error = _row_norms(_widened(found) - exact)
    assert (error <= allowed).all(), f"{label}: a row errs by {(error / allowed).max():.3g} times what is allowed"


def agree(function, textbook, *inputs, device="cpu", tolerance=TOLERANCE):
    """Assert that function(*inputs) and its gradients match the textbook's, and that no input was overwritten."""
    before = [x.clone() if torch.is_tensor(x) else x for x in inputs]
    found, upstream = evaluate(function, inputs, device=device)
    for kept, given in zip(before, inputs, strict=True):
        if torch.is_tensor(kept):
            torch.testing.assert_close(given, kept, rtol=0, atol=0, equal_nan=True)
    exact, _ = evaluate(textbook, [_widened(x) for x in inputs], upstream)
    plain, _ = evaluate(textbook, inputs, upstream)
    for position, results in enumerate(zip(found, exact, plain, strict=True)):
        assert_rows_close(*results, tolerance, f"gradient {position - 1}" if position else "output")
    return found
