"""Each hand-written gradient against autograd on the textbook formula, in fp64."""

import pytest
import torch
import torch.nn.functional as F

from olmo_train.base.micro_batch import IGNORED
from olmo_train.model.kernels import cpu as cpu_kernels
from olmo_train.model.kernels import cpu_attention
from olmo_train.model.loss import ChunkedLoss
from olmo_train.model.masks import dense_mask


def assert_same_with_gradients(ours, textbook, inputs, tolerance):
    results = []
    for function, leaves in [(ours, inputs), (textbook, [tensor.double() for tensor in inputs])]:
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        out = function(*leaves)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
        results.append([out, *torch.autograd.grad(out, leaves, upstream)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("seq", [2, 128, 300])
def test_banded_attention(seq, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(cpu_attention, "_SCORES_AT_ONCE", 2 * 2 * 300 * 128)
    torch.manual_seed(seq)
    inputs = [torch.randn(3, seq, 2, 8).to(dtype).transpose(1, 2) for _ in "qkv"]

    def textbook(q, k, v):
        return (q @ k.mT / 8**0.5 + torch.full((seq, seq), -torch.inf).triu(1)).softmax(-1) @ v

    def ours(q, k, v):
        return cpu_attention.banded_attention(q, k, v, None, None, None, None)

    assert_same_with_gradients(ours, textbook, inputs, tolerance)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("tokens", "n_in", "n_out"), [(1, 16, 40), (50, 16, 7), (5, 64, 300)])
def test_onednn_products(tokens, n_in, n_out, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_PREFER_ONEDNN", True)
    torch.manual_seed(0)
    inputs = [torch.randn(2, tokens, n_in), torch.randn(n_out, n_in)]
    assert_same_with_gradients(cpu_kernels.linear, F.linear, inputs, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("chunk", "z_weight"), [(7, 0.0), (16, 1e-2), (512, 0.5)])
@pytest.mark.parametrize("skips_rows", [False, True])
def test_chunked_loss(chunk, z_weight, dtype, tolerance, skips_rows):
    torch.manual_seed(0)
    targets = torch.randint(257, (3, 20)).masked_fill(torch.rand(3, 20) < 0.3, IGNORED)
    targets[1] = IGNORED
    loss = ChunkedLoss(z_weight, chunk, compiled=False)
    loss.most_targets = int((targets != IGNORED).sum()) if skips_rows else None

    def textbook(hidden, weight):
        logits = (hidden @ weight.T)[targets != IGNORED]
        cross_entropy = F.cross_entropy(logits, targets[targets != IGNORED], reduction="sum")
        return 0.25 * (cross_entropy + z_weight * logits.logsumexp(-1).square().sum())

    inputs = [torch.randn(3, 20, 16).to(dtype), (0.4 * torch.randn(257, 16)).to(dtype)]
    assert_same_with_gradients(lambda h, w: loss(h, w, targets, torch.tensor(0.25))[0], textbook, inputs, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("seed", range(24))
def test_banded_attention_under_documents_and_windows(seed, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(cpu_attention, "_BAND", 32)  # so that documents span several bands
    torch.manual_seed(seed)
    spans, window = [[0, 400], [0, 100, 250, 400]][seed % 2], [None, 1, 50, 200][seed // 2 % 4]
    documents = [None, torch.randint(3, (2, 400)), (torch.rand(2, 400) < 0.01).cumsum(1)][seed % 3]
    positions = torch.cat([torch.arange(*span) for span in zip(spans[::2], spans[1::2], strict=True)])
    allowed = dense_mask(positions[None], 400, documents, window)

    def textbook(q, k, v):
        return (q @ k.mT / 8**0.5).masked_fill(~allowed, -torch.inf).softmax(-1) @ v + q + k[:, :, positions]

    def ours(q, k, v):
        return cpu_attention.banded_attention(q, k, v, spans, documents, window, None) + q + k[:, :, positions]

    inputs = [torch.randn(2, length, 2, 8).to(dtype).transpose(1, 2) for length in (len(positions), 400, 400)]
    assert_same_with_gradients(ours, textbook, inputs, tolerance)


def test_a_band_has_no_keys_of_a_long_document_that_its_queries_are_not_in():
    documents = torch.tensor([[0] * 300 + [1] * 200 + [2] * 10 + [3] * 10])
    bands = cpu_attention._masked_bands(torch.empty(1, 1, 520, 8), [0, 520], documents, None)

    assert [(band.keys.start, band.queries.start, band.queries.stop) for band in bands] == [
        *[(0, 0, 128), (0, 128, 256), (0, 256, 300)],
        *[(300, 300, 428), (300, 428, 500)],
        (500, 500, 520),  # Short documents share a band.
    ]
