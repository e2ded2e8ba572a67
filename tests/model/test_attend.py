"""`attend`, `rotate` and `Readout` against the textbook formulas, in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

from olmo_train.base.micro_batch import IGNORED
from olmo_train.model.attention import attend
from olmo_train.model.masks import dense_mask, make_mask
from olmo_train.model.readout import Readout
from olmo_train.model.rope import RopeTable, rotate
from tests.model.test_kernels import assert_same_with_gradients


def textbook_attention(q, k, v, allowed, scale=None, soft_cap=None):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("options", [{}, {"scale": 0.7}, {"soft_cap": 1.5, "scale": 0.7}])
@pytest.mark.parametrize(("seq", "is_masked"), [(32, False), (32, True), (300, False), (300, True), (1100, False)])
def test_attend_with_other_values_a_scale_and_a_cap(seq, is_masked, options):
    torch.manual_seed(seq)
    documents, window = ((torch.rand(1, seq) < 0.05).cumsum(1), 20) if is_masked else (None, None)
    mask = make_mask(torch.zeros(1, seq), documents, window, sparse=False)
    allowed = dense_mask(torch.arange(seq)[None], seq, documents, window)
    inputs = [torch.randn(1, seq, heads, size).transpose(1, 2) for heads, size in [(2, 8), (1, 8), (1, 12)]]
    assert_same_with_gradients(
        lambda *qkv: attend(*qkv, mask, **options),
        lambda *qkv: textbook_attention(*qkv, allowed, **options),
        inputs,
        1e-5,
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_flex_kernel_takes_the_same_options():
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 32, size) for heads, size in [(2, 16), (1, 16), (1, 32)]]
    mask = create_block_mask(lambda row, head, query, key: key <= query, 1, None, 32, 32, "cpu")
    expected = textbook_attention(*inputs, torch.ones(32, 32).tril().bool(), scale=0.7, soft_cap=1.5)
    torch.testing.assert_close(attend(*inputs, mask, scale=0.7, soft_cap=1.5), expected)


def test_a_readout_refuses_targets_that_were_shifted_by_slicing():
    readout = Readout(torch.zeros(2, 5, 4), torch.zeros(9, 4), vocab_size=9)
    with pytest.raises(ValueError, match=r"every position needs a target or -100, but targets is \(2, 4\)"):
        readout.logprobs(torch.zeros(2, 4, dtype=torch.long))


def rope_for(head_dim):
    table = RopeTable(9, head_dim, 100.0, None)
    table.build()
    return table(9)


@pytest.mark.parametrize("interleaved", [False, True])
def test_part_of_a_head_turns_as_a_head_of_that_size_would(interleaved):
    x = torch.randn(2, 9, 3, 24)
    expected = torch.cat([rotate(x[..., :4], rope_for(4), interleaved), x[..., 4:]], dim=-1)
    torch.testing.assert_close(rotate(x, rope_for(16), interleaved, size=4), expected)
    torch.testing.assert_close(rotate(x, rope_for(4), interleaved), expected)
    torch.testing.assert_close(rotate(x[..., :4], rope_for(16), interleaved), expected[..., :4])
    with pytest.raises(ValueError, match="cannot rotate 6"):
        rotate(x, rope_for(16), size=6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("their_rows", [50, 64])
def test_a_readout_in_chunks(monkeypatch, their_rows, dtype, tolerance):
    monkeypatch.setattr("olmo_train.model.readout.chunk_tokens", lambda *_: 7)
    torch.manual_seed(0)
    targets = torch.randint(50, (3, 10)).masked_fill(torch.rand(3, 10) < 0.3, IGNORED)
    theirs = [torch.randn(3, 10, 8).to(dtype), torch.randn(their_rows, 8).to(dtype)]

    def ours(hidden, weight):
        readout = Readout(hidden, weight, vocab_size=50)
        kl = readout.kl(Readout(*theirs, vocab_size=50), temperature=2.0)
        return torch.stack([readout.logprobs(targets), readout.log_normalisers(targets), kl])

    def textbook(hidden, weight):
        logits, their_logits = hidden @ weight.T, theirs[0].double() @ theirs[1].double().T
        logprobs = -F.cross_entropy(logits.mT, targets, reduction="none")
        kl = F.kl_div(
            (logits[..., :50] / 2).log_softmax(-1), (their_logits[..., :50] / 2).softmax(-1), reduction="none"
        )
        return torch.stack([logprobs, logits.logsumexp(-1) * (targets != IGNORED), kl.sum(-1)])

    inputs = [torch.randn(3, 10, 16).to(dtype), (0.4 * torch.randn(56, 16)).to(dtype)]
    assert_same_with_gradients(ours, textbook, inputs, tolerance)
