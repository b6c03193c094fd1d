"""Readers pass through whichever links that pays for, and plans cost the host little."""

import gc
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from qlayers.runtime import executor, plans
from tests.contract import textbook
from tests.contract.harness import kets
from tests.functional.test_cost import MEGABYTE, LargestTensor


def steps_of(operation, function, *arguments):
    return [step.sizes for step in ql.explain(function, *arguments) if step.operation == operation]


def largest_tensor(function, *arguments):
    """In bytes, of all that the plans make."""
    sizes = [0]

    def noted(bound, *others, initialise=executor.Bound.__init__):
        initialise(bound, *others)
        for block in [block for stage in bound.plan.forward for block in stage.writes.values()]:
            sizes.append(executor.value_of(block.slot().numel(), bound.values) * block.dtype.itemsize)

    executor.forget()
    with mock.patch.object(executor.Bound, "__init__", noted):
        function(*arguments)
    return max(sizes)


def test_a_mixture_of_mixtures_measures_each_distinct_word_once():
    sentences = ql.ComplexEmbeddingMixture(50, 64)(torch.arange(8 * 12 * 20).view(8, 12, 20) % 50)
    documents = F.mix(sentences, torch.rand(8, 12))
    assert [x["batch"] * x["tokens"] for x in steps_of("measure_kets", ql.Measurement(64, 30), documents)] == [50]


def test_an_index_copies_no_state():
    rho, picks = F.mix(kets(100, 30, 64)), torch.randint(100, (5000,))
    with LargestTensor() as largest:
        picked = rho[picks]
    assert max(largest.size, largest_tensor(F.measure, picked, kets(4, 64))) < MEGABYTE


def test_a_povm_goes_back_through_a_partial_trace_and_a_lindblad_step():
    rho, step, povm = F.mix(kets(3000, 1, 32)), ql.Lindblad(32, 3), ql.POVM(8, 2)
    reduced = F.partial_trace(step(rho), (8, 4), 0)
    assert largest_tensor(povm, reduced) < 3000 * 32 * 32 * 4 / 3
    torch.testing.assert_close(povm(reduced), povm(ql.DensityMatrix.from_dense(reduced.to_dense())))


def test_layers_of_attention_over_states_take_no_more_than_their_matrices():
    def layers():
        rho = ql.DensityMatrix.from_state(kets(2, 16, 16))
        for _ in range(4):
            rho = F.attention(rho, rho, rho, scale=16.0)
        F.measure(rho, torch.randn(8, 16))

    assert largest_tensor(layers) <= 4 * (2 * 16 * 16 * 16 * 8)


def test_spectra_neither_copy_shared_kets_nor_form_the_matrices_of_few():
    assert largest_tensor(F.entropy, F.mix(kets(1, 1000, 32), torch.rand(100, 1000))) < 8 * MEGABYTE
    assert largest_tensor(F.entropy, F.mix(kets(20, 256), offsets=torch.arange(4) * 5)) < MEGABYTE / 8


def test_a_saved_state_holds_only_its_own_words():
    file, rho = io.BytesIO(), ql.freeze(ql.ComplexEmbeddingMixture(5000, 64))(torch.randint(5000, (2, 5)))
    torch.save(rho, file)
    assert file.tell() < 20_000
    file.seek(0)
    torch.testing.assert_close(torch.load(file).to_dense(), rho.to_dense())


def test_a_search_of_materialised_states_is_one_product():
    documents, query = F.mix(kets(3000, 40, 16)).materialize(), F.mix(kets(5, 16))
    steps = ql.explain(F.overlap, query, documents)
    assert len([step for step in steps if 3000 in step.sizes.values() and step.operation != "clamp_probabilities"]) == 1


def text_net():
    net, ids = (
        nn.Sequential(ql.ComplexEmbeddingMixture(100, 16, 0), ql.Measurement(16, 20, scaled=True)),
        torch.randint(100, (32, 20)),
    )
    return lambda: net(ids)


def evolved_mixture():
    x, unitary, vectors = [x.requires_grad_() for x in (kets(4, 9, 16), kets(16, 16), kets(5, 16))]
    return lambda: F.measure(F.evolve(F.mix(x), unitary), vectors)


def evolved_constants():
    """Kets that need no gradient are shared by the mixture, and then copied by the map."""
    x, unitary, vectors = kets(4, 9, 16), kets(16, 16).requires_grad_(), kets(5, 16)
    return lambda: F.measure(F.evolve(F.mix(x), unitary), vectors)


def beside_a_frozen_table():
    """Kets that a frozen table gave are alive, and have no part in the call."""
    call = evolved_constants()
    call.others = ql.freeze(ql.ComplexEmbedding(5, 4))(torch.arange(3))
    return call


def nodes_behind(node):
    return set() if node is None else {node}.union(*[nodes_behind(x) for x, _ in node.next_functions])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [text_net, evolved_mixture, evolved_constants, beside_a_frozen_table])
def test_a_warm_call_is_few_python_calls_and_at_most_two_nodes(make, autocast):
    call, events = make(), []
    with torch.autocast("cpu", enabled=autocast):
        call()
        gc.disable()  # a collection would run the callbacks and finalisers that other tests left
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            found = call()
        finally:
            sys.setprofile(None)
            gc.enable()
    assert events.count("call") <= 100
    assert sum("Plan" in node.name() for node in nodes_behind(found.grad_fn)) <= 2


def test_lengths_share_plans_and_the_cache_is_bounded(forgetful):
    vectors = kets(3, 8)
    with mock.patch.object(plans, "Plan", wraps=plans.Plan) as planned:
        for length in range(33, 65):
            F.measure(F.mix(kets(4, length, 8)), vectors)
    assert planned.call_count == 2
    assert all(cache.cache_info().maxsize for cache in [*executor.caches, plans._bucket])


def test_results_do_not_depend_on_the_sizes_that_came_before(forgetful):
    x, vectors = kets(7, 40, 12), kets(30, 12)
    first = F.measure(F.mix(x), vectors)
    executor.forget()
    F.measure(F.mix(kets(8, 33, 12)), vectors)
    assert torch.equal(F.measure(F.mix(x), vectors), first)


def test_threads_share_the_plans(forgetful):
    inputs, vectors = [kets(3, 2 + job % 23, 6) for job in range(120)], kets(4, 6)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: F.measure(F.mix(x, window=2), vectors)[:, 0], inputs))
    torch.testing.assert_close(found, [textbook.measure(textbook.mix(x[:, :2]), vectors) for x in inputs])


def test_explain_prints_each_stage_with_its_slots():
    steps = ql.explain(evolved_mixture())
    lines = str(steps).splitlines()
    assert lines[0].startswith("plan read(x0 [4, 9, 16]")
    assert [step.operation for step in steps] == [x.split(" = ")[1].split("(")[0] for x in lines if " = " in x]
