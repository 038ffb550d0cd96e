"""Each fast layer against its plain equation, on sizes that are not multiples of anything."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from loramux.adapters.adapter import Adapter, LowRankWeights
from loramux.engine import kernels
from loramux.engine.layers import attention, int8
from loramux.engine.layers.attention import KvStore, PackedAttention, Span
from loramux.engine.layers.backend import Backend, choose_backend
from loramux.engine.layers.low_rank import LowRankPlanner, Run
from loramux.engine.layers.norm import RmsNorm

BUILDS = ["torch", *kernels.available()]
SEEDS = range(12)


@pytest.fixture(autouse=True)
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def int8_matrix(kind, weight, bias, columns):
    if kind in kernels.available():
        return int8.KernelInt8(weight, bias, columns, kernels.available()[kind])
    return {"onednn": int8.OneDnnInt8, "int_mm": int8.IntMatmulInt8}[kind](weight, bias, columns)


@pytest.mark.parametrize("kind", ["onednn", "int_mm", *kernels.available()])
def test_int8_is_close_despite_outliers_and_keeps_rows_apart(kind):
    for seed in SEEDS:
        torch.manual_seed(seed)
        rows, inputs, outputs = (random.Random(seed * 3 + i).randint(20, 300) for i in range(3))
        weight, bias, x = torch.randn(inputs, outputs).T, torch.randn(outputs), torch.randn(rows, inputs)
        x[:, 3] *= 500
        x[1], x[2], x[3] = 0, x[2].abs(), -x[3].abs()
        matrix = int8_matrix(kind, weight, bias, torch.tensor([3, 7]))
        y = matrix(x)
        assert (matrix.dense() - weight).abs().max() <= weight.abs().max() / 126
        assert (y - F.linear(x, weight, bias)).abs().max() < 0.15 * inputs**0.5
        for count in (1, 2, 3, 4, 5, 6, 7):
            torch.testing.assert_close(matrix(x[:count]), y[:count], rtol=1e-5, atol=1e-3)
        x[0, 5] = torch.nan
        poisoned = matrix(x)
        assert poisoned[0].isnan().all()
        assert poisoned[1:].equal(y[1:])


@pytest.mark.parametrize("build", list(kernels.available()))
def test_the_int8_kernel_is_exact_on_whole_numbers_however_large(build):
    for seed in SEEDS:
        torch.manual_seed(seed)
        draw = random.Random(seed)
        inputs, outputs = draw.randint(200, 500), draw.randint(20, 200)
        # From bell-shaped weights to ones that are all of a size. Some rows have one sign.
        weight = torch.randn(outputs, inputs).mul(draw.choice([0.2, 1, 500])).clamp(-1, 1)
        weight[::5], weight[1::5] = weight[::5].abs(), -weight[1::5].abs()
        sample = torch.randn(9, inputs) ** draw.choice([1, 3, 9])  # Its tails decide the largest byte.
        matrix = int8.KernelInt8(weight, None, torch.tensor([2]), kernels.available()[build], sample)
        codes = (matrix.dense() * matrix.keep / matrix.scales[:, None]).round()
        # For each output, the inputs that drive its sums furthest up, and furthest down.
        x = torch.cat([torch.ones(1, inputs), codes > 0, codes < 0]) * (matrix.largest_byte - 1)
        x[:, 0], x[:, 1] = 0, matrix.largest_byte - 1
        # The shift rounds away, but makes the zero point 1 and so the bytes as large as they ever are.
        shifted = (x - 0.375) * matrix.keep
        assert matrix(shifted).equal(F.linear(x, codes) * matrix.scales)


@pytest.mark.parametrize("build", list(kernels.available()))
def test_the_int8_kernel_gives_a_row_the_same_bits_in_a_batch_of_any_size(build):
    for seed in SEEDS:
        torch.manual_seed(seed)
        draw = random.Random(seed)
        inputs, outputs = draw.choice([8, 64, 65, 191, 768]), draw.choice([1, 33, 64, 130])
        weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(700, inputs)
        matrix = int8_matrix(build, weight, bias, torch.tensor([3, 7]))
        alone = torch.stack([matrix(row) for row in x])
        for rows in (*range(1, 51), 312, 313, 700):  # around each size of tile and block
            assert matrix(x[:rows]).equal(alone[:rows]), (seed, rows)


@pytest.mark.parametrize("build", list(kernels.available()))
@pytest.mark.parametrize("power", [1, 3, 5])
def test_the_int8_kernel_rounds_about_as_well_as_onednn_whatever_the_inputs_tails(build, power):
    torch.manual_seed(power)
    weight, x, columns = torch.randn(200, 768), torch.randn(100, 768) ** power, torch.tensor([2])
    matrix = int8.KernelInt8(weight, None, columns, kernels.available()[build], x[:50])
    plain = int8.OneDnnInt8(weight, None, columns)
    error, plain_error = ((each(x[50:]) - F.linear(x[50:], weight)).norm() for each in (matrix, plain))
    assert error < 1.1 * plain_error


@pytest.mark.parametrize("kind", ["onednn", "int_mm", *kernels.available()])
def test_int8_takes_weights_and_samples_that_are_all_zero(kind):
    weight, bias, x = torch.zeros(20, 40), torch.randn(20), torch.randn(3, 40)
    assert int8_matrix(kind, weight, bias, torch.tensor([2]))(x).equal(bias.expand(3, 20))
    if kind in kernels.available():
        matrix = int8.KernelInt8(torch.eye(40), None, torch.tensor([2]), kernels.available()[kind], x * 0)
        torch.testing.assert_close(matrix(x), x, rtol=0, atol=0.05)


@pytest.mark.parametrize("build", BUILDS)
def test_low_rank_gives_each_row_its_own_adapter(build):
    for seed in SEEDS:
        draw = random.Random(seed)
        torch.manual_seed(seed)
        sizes = [(draw.randint(1, 150), draw.randint(1, 150)) for _ in range(3)]
        terms = {None: None}
        for _ in range(4):
            ranks = [draw.choice([0, 1, 5, 17, 36]) for _ in sizes[1:]] + [2]
            pairs = [(torch.randn(r, i), torch.randn(r, o)) for r, (i, o) in zip(ranks, sizes, strict=True)]
            starts = np.cumsum([0] + [down.numel() + up.numel() for down, up in pairs])[:-1]
            buffer = torch.cat([part.flatten() for pair in pairs for part in pair])
            terms[Adapter(LowRankWeights(buffer, np.stack([starts, ranks], 1), max(ranks), 150))] = pairs
        edges = np.cumsum([0] + [draw.choice([1, 1, 2, 33, 70]) for _ in range(9)]).tolist()
        runs = [Run(edges[i], edges[i + 1], draw.choice(list(terms))) for i in range(9)]
        batch = LowRankPlanner(choose_backend("cpu", build)).plan(runs)
        repeat = draw.choice([1, 3])  # rows for each unit
        for layer, (inputs, outputs) in enumerate(sizes):
            x, y = torch.randn(edges[-1], repeat, inputs), torch.randn(edges[-1], repeat, outputs)
            expected = y.clone()
            for start, stop, adapter in runs:
                if adapter:
                    down, up = terms[adapter][layer]
                    expected[start:stop] += x[start:stop] @ down.T @ up
            if batch.ranks[layer]:
                batch.add(layer, x, y)
            torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-3)


def plain_attention(q, k, v, causal, window):
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (distance.abs() >= (window or len(k))) | ((distance < 0) & causal)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k).mul(0.3).masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def varlen_as_documented(
    q, k, v, q_edges, k_edges, max_q, max_k, *, scale, window_size, enable_gqa, **paging
):
    """torch's kernel has no CPU form. This follows its documentation, to check the arguments that it is given."""
    assert (scale, enable_gqa) == (0.3, q.shape[1] != k.shape[-2])
    assert (max_q, max_k) == (q_edges.diff().max(), k_edges.diff().max())
    assert {tensor.dtype for tensor in (q_edges, k_edges, *paging.values())} == {torch.int32}
    left, right = window_size
    assert right in (0, left)
    results = []
    for n in range(len(q_edges) - 1):
        if paging:
            keys = [x[paging["block_table"][n]].flatten(0, 1)[: paging["seqused_k"][n]] for x in (k, v)]
        else:
            keys = [x[k_edges[n] : k_edges[n + 1]] for x in (k, v)]
        results.append(plain_attention(q[q_edges[n] : q_edges[n + 1]], *keys, right == 0, left + 1))
    return torch.cat(results)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("build", [*BUILDS, "varlen"])
def test_packed_attention_keeps_sequences_apart(build, causal, monkeypatch):
    monkeypatch.setattr(attention.varlen, "varlen_attn", varlen_as_documented)
    backend = (
        Backend(torch.device("cpu"), torch.float32, varlen=True)
        if build == "varlen"
        else choose_backend("cpu", build)
    )
    for seed in SEEDS:
        draw = random.Random(seed)
        torch.manual_seed(seed)
        size, key_heads, window = draw.choice([6, 64, 80]), draw.choice([1, 2, 4]), draw.choice([0, 0, 9])
        store = KvStore((1, key_heads, size), 400, 4, backend) if causal else None
        free = draw.sample(range(400), 400)
        if store:
            store.tensor.fill_(torch.nan)
        spans, parts = [], []
        for _ in range(5):
            queries, past = draw.choice([1, 1, 7, 60]), draw.choice([0, 3, 150]) * causal
            q, k, v = torch.randn(queries, 4, size), *torch.randn(2, past + queries, key_heads, size)
            pages = [free.pop() for _ in range(-(-len(k) // 4))]
            if store:
                store.tensor[0, :, store.slots(pages, past)] = torch.stack([k[:past], v[:past]])
            spans.append(Span(sum(span.queries for span in spans), queries, past, pages))
            parts.append((q, k[past:], v[past:], plain_attention(q, k, v, causal, window)))
        q, k, v, expected = map(torch.cat, zip(*parts, strict=True))
        torch.testing.assert_close(
            PackedAttention(spans, store, backend)(0, q, k, v, 0.3, window), expected, atol=2e-5, rtol=1e-4
        )


@pytest.mark.parametrize("build", BUILDS)
def test_rms_norm(build):
    weight, x = torch.randn(77), torch.randn(2, 40, 77)
    norm = RmsNorm(torch.nn.Parameter(weight, requires_grad=False), 1e-5, choose_backend("cpu", build))
    torch.testing.assert_close(norm(x), weight * x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt())
