"""Multi-token prediction: its loss against a plain formula, and the same run under every layout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from olmo_train import Generator, Trainer, Transformer, UserError
from olmo_train.base.blocks import BlockInputs
from olmo_train.interop.hf.weights import HfWeights
from olmo_train.parallel.layout import Layout
from olmo_train.plan.estimate import holding
from olmo_train.tools.inspection import samples_of_step
from tests.interop.test_hybrids import OWN_QWEN, SPARSE
from tests.model.test_experts import keeping_gradients
from tests.model.test_whole_parts import PARTS
from tests.parallel.test_layouts import assert_same_rows
from tests.support.chats import examples_in
from tests.support.lab import LOSS, Lab, assert_identical
from tests.support.layouts import C, P, T, slow
from tests.support.meddling import without_generating_code
from tests.train.test_any_number_of_ranks import assert_same_bits, chats, held_out

MTP = "model.mtp={depth: 2, weight: 0.3}"
MTP_LOSS = "train/MtpLoss"
EOS = 9
MASKING = f"data={{document_masking: true, eos_token_id: {EOS}}}"
EXPERTS = "model.moe={n_experts: 4, d_ff: 24, dense_layers: 1, bias_rate: 0.01}"
# Neither the sequence nor the batch divides, so there is padding of both kinds.
AWKWARD = (MTP, "data.seq_len=29", "train={duration: 3, global_batch_size: 5, micro_batch_size: 2}")
AWKWARD += ("optim={lr: 3e-3, eps: 1e-4}", "log.layer_norms=true")


def plain_losses(model, documents):
    """Returns each depth's mean cross-entropy, from the paper's formulas, for one document at a time.

    A document is its tokens, and which of them are labels.
    """

    def normalised(x, norm):
        return F.rms_norm(x, x.shape[-1:], norm.weight, model.config.norm_eps)

    def through(block, x):
        return block(x[None], BlockInputs(model.rope(len(x)), None, None, None, None, {}))[0]

    head = (model.head or model.embedding).weight
    by_depth = [[] for _ in model.mtp]
    for tokens, is_label in documents:
        hidden = model.embedding.weight[tokens]
        for block in model.blocks:
            hidden = through(block, hidden)
        hidden = normalised(hidden, model.norm)

        for k, layer in enumerate(model.mtp, 1):
            if len(tokens) <= k + 1:
                break
            embedded = normalised(model.embedding.weight[tokens[k:]], layer.token_norm)
            joined = torch.cat([embedded, normalised(hidden[:-1], layer.hidden_norm)], dim=-1)
            hidden = normalised(through(layer.block, joined @ layer.projection.weight.T), layer.norm)
            logits = model.config.logit_scale * hidden[:-1] @ head.T
            by_depth[k - 1].append(F.cross_entropy(logits, tokens[k + 1 :], reduction="none")[is_label[k + 1 :]])
    return torch.stack([torch.cat(losses).mean() for losses in by_depth])


@pytest.mark.parametrize("options", [(), (MASKING, "model={tie_embeddings: true, logit_scale: 0.5}")])
def test_a_step_has_the_loss_and_the_gradients_of_the_plain_formula(lab, options):
    options = (MTP, *options, "train={stop_at: 1, global_batch_size: 5, micro_batch_size: 3, z_loss: 0}")
    run = lab.train("run", *options, meddle=partial(keeping_gradients, gradients := {}))
    config = lab.config(*options)
    model = Transformer(config.model, config.seed)
    assert config.model.n_parameters == sum(parameter.numel() for parameter in model.parameters())

    batch = gradients.pop("batch")
    is_eos = (batch == EOS) & (MASKING in options)
    ids = is_eos.cumsum(dim=1) - is_eos.int()
    documents = [row[of_row == n] for row, of_row in zip(batch, ids, strict=True) for n in of_row.unique()]
    assert (len(documents) > len(batch)) == (MASKING in options)

    mtp_loss = plain_losses(model, [(tokens, tokens >= 0) for tokens in documents]).mean()
    next_token = F.cross_entropy(model(batch, documents=ids)[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
    assert run.rows[0][MTP_LOSS] == pytest.approx(mtp_loss.item(), abs=1e-5)
    assert run.rows[0][LOSS] == pytest.approx(next_token.item(), abs=1e-5)

    (next_token + 0.3 * mtp_loss).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ()), (2, (C,))])
def test_packed_conversations_predict_only_their_own_answers(lab, ranks, layout):
    options = (MTP, *chats(lab))
    n_rows = Trainer(lab.config(*options, "train.global_batch_size=1", name="unused")).stream.epoch_size
    run = lab.train("run", *options, *layout, f"train={{duration: 1, global_batch_size: {n_rows}}}", ranks=ranks)

    config = lab.config(*options)
    examples = [(torch.tensor(tokens), torch.tensor(mask)) for tokens, mask in examples_in(lab.folder / "chats")]
    with torch.no_grad():
        expected = plain_losses(Transformer(config.model, config.seed), examples).mean()
    assert run.rows[0][MTP_LOSS] == pytest.approx(expected.item(), abs=1e-5)


HYBRID = "model={attention: [softmax, gated_deltanet], tie_embeddings: true}"
CARRIER = (PARTS, "model.block=carrier")


@slow
@pytest.mark.parametrize(
    ("ranks", "layout", "model"),
    [
        (2, (T,), (MASKING, "optim={name: muon, mup_base_width: 16}")),
        (2, (C,), (MASKING, HYBRID)),
        (2, (P, "train.activation_checkpointing=true"), (MASKING,)),
        (2, ("parallel.expert=2",), (EXPERTS,)),
        (2, ("parallel.reshard=false",), (HYBRID,)),
        (2, (P, "parallel.interleave=2"), (*CARRIER, "model.n_layers=4")),
        (4, (T, C), ("train.objective={name: plain_next_token}", PARTS)),
        (8, (T, C, P, "parallel.expert=2"), (MASKING, EXPERTS)),
    ],
)
def test_every_layout_follows_one_process_through_a_resume(lab, ranks, layout, model):
    options = (*AWKWARD, *model, held_out(lab))
    lab.train("run", *options, *layout, "train.stop_at=1", ranks=ranks)
    run = lab.train("run", *options, *layout, ranks=ranks)
    assert MTP_LOSS in run.rows[-1]
    assert_same_rows(run, lab.train("one", *options))


@pytest.mark.parametrize(("counts", "layout"), [((1, 2), ()), pytest.param((2, 4), (P,), marks=slow)])
def test_the_number_of_data_ranks_changes_no_bit(lab, counts, layout):
    options = (*AWKWARD, MASKING, EXPERTS, "model.dropout=0.1", "train.same_bits=true", *layout)
    assert_same_bits(*(lab.train(f"on-{ranks}", *options, ranks=ranks) for ranks in counts))


@slow
def test_it_compiles_in_bf16(lab):
    options = (*AWKWARD, MASKING, "train.duration=2")
    compiled = lab.train("compiled", *options, "train={compile: true, precision: bf16}", meddle=without_generating_code)
    assert compiled.column(MTP_LOSS) == pytest.approx(lab.train("eager", *options).column(MTP_LOSS), abs=0.03)


def test_the_last_stage_is_planned_with_its_blocks_and_the_embedding(lab):
    model = lab.config(MTP, "model.n_layers=8").model
    layout = Layout(ranks=2, shards=1, pipeline=2)
    first, last = layout.stage_layers(model)
    assert last.stop == 10 and len(first) > len(last)
    assert holding(model, layout, 1).ends == 2 * holding(model, layout, 0).ends


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("mtp"))
    return lab.train("run", MTP, "train.duration=2", "data.tokenizer=bytes")


def test_an_export_with_no_place_for_it_leaves_it_out(trained, cli, tmp_path):
    from transformers import AutoModelForCausalLM

    result = cli("export", trained, tmp_path / "out")
    assert "model.mtp" in result.out + result.err
    theirs, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())

    ours = Generator.load(str(trained)).model
    tokens = torch.arange(20)[None]
    assert not [name for name, _ in ours.named_parameters() if "mtp" in name]
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("change", "kept"), [((), ()), (("model.mtp.depth=1",), ("mtp.0.",))])
def test_a_new_run_may_drop_its_layers(lab, trained, change, kept):
    start = (f"load_path={trained}", "load_progress=false", *change)
    loaded = lab.train("run", *start, "train.stop_at=0").tensors()
    stored = trained.tensors()
    wanted = [name for name in stored if not name.startswith("mtp.") or name.startswith(kept)]
    torch.testing.assert_close(loaded, {name: stored[name] for name in wanted}, rtol=0, atol=0)


def test_a_resume_may_change_its_weight_and_not_its_depth(lab):
    lab.train("run", MTP, "train={duration: 3, stop_at: 1}")
    with pytest.raises(UserError, match=r"model\.mtp\.depth"):
        lab.train("run", "model.mtp={depth: 1, weight: 0.3}", "train.duration=3")
    assert_identical(lab.train("run", MTP, "train.duration=3"), lab.train("whole", MTP, "train.duration=3"))


DEEPSEEK = (
    "model={attention: latent, norm_position: pre, n_kv_heads: null, rope: {dim: 4}, latent: {kv_rank: 12}}",
    "model.moe={n_experts: 4, d_ff: 12, shared_d_ff: 12, score: sigmoid, dense_layers: 1, bias_rate: 0.01}",
)


@pytest.mark.parametrize(
    ("model", "stored_name"),
    [((*DEEPSEEK, MTP), "model.layers.3.eh_proj.weight"), ((*OWN_QWEN, SPARSE, "model.mtp={}"), "mtp.fc.weight")],
)
def test_a_family_with_a_place_for_it_has_it_both_ways(lab, cli, model, stored_name):
    model = (*model, "model.rope.layout=half")
    run = lab.train("run", *model, "train.duration=2")
    cli("export", run, lab.folder / "out")
    assert stored_name in load_file(lab.folder / "out/model.safetensors")

    start = (f"load_path={lab.folder}/out", "load_progress=false", "train.stop_at=0")
    torch.testing.assert_close(lab.train("back", *model, *start).tensors(), run.tensors(), rtol=0, atol=0)
    without = HfWeights(str(lab.folder / "out"))
    [note] = without.notes
    assert not without.model.mtp and "model.mtp" in note


def test_transformers_drafts_from_the_exported_layers_what_they_were_trained_to(lab, cli):
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    options = (*DEEPSEEK, "model.mtp={}", "train={duration: 2, global_batch_size: 5, z_loss: 0}")
    run = lab.train("run", *options, "train.stop_at=1")
    cli("export", run, lab.folder / "out")
    main = AutoModelForCausalLM.from_pretrained(lab.folder / "out", experts_implementation="eager")
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # It expects the published model's layer 61.
    drafter = MtpModel.from_pretrained(main)

    tokens = torch.tensor([sample["tokens"] for sample in samples_of_step(lab.config(*options), 2)])
    with torch.no_grad():
        hidden = main.model(tokens[:, :-2]).last_hidden_state
        positions = torch.arange(1, tokens.shape[1] - 1)[None]
        logits = main.lm_head(drafter.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:-1]))
    expected = F.cross_entropy(logits.flatten(0, 1), tokens[:, 2:].flatten())
    assert lab.train("run", *options).rows[-1][MTP_LOSS] == pytest.approx(expected.item(), abs=1e-5)
