"""Each private name of torch that the model and the step use still does what they rely on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from olmo_train.base import torch_private
from olmo_train.job.world import join_world
from tests.support.ranks import on_ranks


def test_norms():
    assert [norm.item() for norm in torch_private.norms([torch.tensor([3.0, 4.0]), torch.ones(3, 3)])] == [5, 3]


def test_rows_that_are_marked_dynamic_compile_once():
    graphs = []
    double = torch.compile(lambda x: 2 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (3, 5):
        torch_private.mark_rows_dynamic(x := torch.ones(rows, 2))
        double(x)
    assert len(graphs) == 1


def test_a_persistent_buffer_is_one_in_the_state_dict():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("made", torch.ones(1), persistent=False)
    assert [name for name in ("saved", "made") if torch_private.is_persistent(module, name)] == [*module.state_dict()]


def test_the_gradient_of_softmax():
    scores, upstream = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    [expected] = torch.autograd.grad(scores.softmax(-1), scores, upstream)
    torch.testing.assert_close(torch_private.softmax_gradient(upstream, scores.softmax(-1)), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_the_product_by_onednn():
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    torch.testing.assert_close(torch_private.onednn_linear(x, weight), x @ weight.T)


def collectives():
    x, group = torch.tensor([1.0, 2.0]) * 10 ** join_world().rank, dist.group.WORLD.group_name
    results = torch_private.all_gather(x, 2, group), torch_private.reduce_scatter(x, 2, group)
    return [result.tolist() for result in (*results, torch_private.all_reduce(x, "max", group))]


def test_the_collectives():
    assert on_ranks(2, collectives) == [[[1, 2, 10, 20], [own], [10, 20]] for own in (11, 22)]
