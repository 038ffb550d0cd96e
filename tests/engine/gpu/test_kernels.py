"""Each back end's operations against their plain equations, on sizes that are not multiples of anything."""

import random
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from loramux.adapters.adapter import Adapter, LayerOverride
from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.backend import choose_backend
from loramux.engine.batch import BatchFormat, batch_of_texts
from loramux.engine.kernels.cpu import library
from loramux.engine.kernels.stack import Activation, NormWeights
from loramux.engine.kernels.triton import TritonKernels, pointwise
from loramux.engine.kernels.twins.attention import slots_of
from loramux.engine.lora.table import FlatAdapter, flatten, runs_of
from loramux.engine.quant.grouped import Code, GroupedWeight
from loramux.engine_settings import EngineSettings
from tests.support.devices import DEVICE, DTYPES

TRITON = [("triton", dtype) for dtype in DTYPES]
OTHERS = [("torch", "float32"), *((build, "float32") for build in library.available() if DEVICE == "cpu")]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_backend(name, dtype):
    backend = choose_backend(EngineSettings(model="", device=DEVICE, kernels=name, dtype=dtype), "llama")
    if name == "triton" and DEVICE == "cpu":  # with enough multiprocessors that work is split
        return type(backend)(backend.dtype, TritonKernels(backend.inputs, 512, 16, None))
    return backend


@pytest.fixture(params=TRITON + OTHERS, ids="-".join)
def backend(request):
    return make_backend(*request.param)


@pytest.fixture(params=TRITON, ids="-".join)
def triton_backend(request):
    return make_backend(*request.param)


def draws(backend):
    """Triton gets fewer, since it must interpret or compile each."""
    for seed in range(12 if backend.kernels.name != "triton" else 3 if DEVICE == "cpu" else 6):
        seed += 3 * (backend.dtype is not torch.float32)
        torch.manual_seed(seed)
        backend.inputs.begin()
        yield random.Random(seed)


def normal(backend, *shape):
    """In float32, with values that the compute type holds exactly."""
    return torch.randn(shape).to(backend.dtype).float()


def on(backend, tensor):
    return None if tensor is None else tensor.to(backend.device, backend.dtype, copy=True)


def assert_near(actual, expected):
    limit = TOLERANCES[actual.dtype] * max(1, float(expected.abs().max()))
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=limit)


def resident(backend, overrides):
    """Between two runs of NaN, which any read outside the adapter would spread."""
    flat = flatten(
        Adapter(overrides=overrides), {name: row for row, name in enumerate("abc")}, backend.dtype, False
    )
    guard = torch.full((1 << 16,), 255, dtype=torch.uint8)
    memory = torch.cat([guard, flat.buffer, guard]).to(backend.device)
    return FlatAdapter(flat.spec, memory[len(guard) : -len(guard)])


def test_each_row_gets_its_own_adapters_terms(backend):
    for draw in draws(backend):
        inputs, outputs = draw.choice([7, 150, 700]), draw.randint(1, 300)

        def low_rank(rank, inputs=inputs, outputs=outputs):
            return {"down": normal(backend, rank, inputs), "up": normal(backend, rank, outputs)}

        scale, shift = torch.rand(outputs) + 0.5, torch.randn(outputs)
        whole = {"weight": normal(backend, draw.randint(1, outputs), inputs)}
        overrides = [
            LayerOverride(**low_rank(1)),
            LayerOverride(**low_rank(draw.choice([5, 17, 36]))),
            LayerOverride(**low_rank(16), out_scale=scale, shift=shift),
            LayerOverride(shift=shift),
            LayerOverride(parameters=whole | {"bias": torch.randn(len(whole["weight"]))}),
            LayerOverride(parameters=whole),
        ]
        terms = {resident(backend, {"b": override}): override for override in overrides}
        owners = draw.sample(
            [*terms, None, resident(backend, {"a": LayerOverride(**low_rank(3))})], len(terms) + 2
        )
        edges = list(accumulate((draw.choice([1, 1, 2, 19]) for _ in owners), initial=0))
        repeat = draw.choice([1, 3])  # rows for each unit
        x, y = normal(backend, edges[-1], repeat, inputs), normal(backend, edges[-1], repeat, outputs)
        runs, actual = runs_of(owners, edges), on(backend, y)
        planned = backend.kernels.terms(runs)
        backend.inputs.send()
        planned.add(1, on(backend, x), actual)
        for start, stop, adapter in runs:
            override, given, expected = terms.get(adapter, LayerOverride()), x[start:stop], y[start:stop]
            if override.parameters:
                expected = F.linear(given, **override.parameters)
            if override.down is not None:
                expected = expected + given @ override.down.T @ override.up
            expected = expected * (1 if override.out_scale is None else scale) + (
                0 if override.shift is None else shift
            )
            assert_near(actual[start:stop, :, : expected.shape[-1]], expected)


def test_each_row_gets_its_own_adapters_norm(backend):
    for draw in draws(backend):
        size, centered = draw.choice([6, 77, 3000]), draw.random() < 0.5
        weight, own_weight, bias, own_bias = normal(backend, 4, size)
        bias, own_bias = (bias, own_bias) if centered else (None, None)
        whole = {"weight": own_weight} | ({"bias": own_bias} if centered else {})
        owners = [
            None,
            resident(backend, {"c": LayerOverride(parameters=whole)}),
            resident(backend, {"c": LayerOverride(shift=weight)}),
        ]
        x = normal(backend, 3, 2, size)
        norm = NormWeights(2, on(backend, weight), on(backend, bias), 1e-5, centered)
        planned = backend.kernels.terms(runs_of(owners, [0, 1, 2, 3]))
        backend.inputs.send()
        rows = x - x.mean(-1, keepdim=True) * centered
        rows = rows / (rows.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
        usual, own = (rows * w + (0 if b is None else b) for w, b in ((weight, bias), (own_weight, own_bias)))
        assert_near(
            planned.normalize(norm, on(backend, x)), torch.stack([usual[0], own[1], usual[2] + weight])
        )
        assert_near(backend.kernels.normalize(norm, on(backend, x)), usual)


def plain_attention(q, k, v, causal, window):
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (distance.abs() >= (window or len(k))) | ((distance < 0) & causal)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k).mul(0.3).masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize("step", ["encoder", "prefill", "decode"])
def test_attention_keeps_sequences_apart(backend, step):
    causal = step != "encoder"
    for draw in draws(backend):
        size, window = draw.choice([7, 64, 80, 256]), draw.choice([0, 0, 9, 70])
        heads, key_heads = draw.choice([(2, 2), (6, 2), (3, 1), (19, 1)][: 4 if step == "decode" else 3])
        page_tokens = draw.choice([1, 3, 16]) * causal
        queries = np.array([1] * 3 if step == "decode" else draw.sample([1, 1, 7, 40, 70], 3), dtype=np.int32)
        lengths = queries + np.array(draw.sample([0, 3, 150], 3), dtype=np.int32) * causal
        whole = batch_of_texts([[0] * length for length in lengths], BatchFormat(page_tokens))
        whole.pages = np.array(draw.sample(range(500), len(whole.pages)), dtype=np.int32)
        batch = batch_of_texts([[0] * count for count in queries], BatchFormat())
        batch.lengths, batch.page_starts, batch.pages = lengths, whole.page_starts, whole.pages

        kv_cache = None
        if causal:
            kv_cache = KvCache((1, key_heads, size), 500, page_tokens, backend.device, backend.dtype)
            kv_cache.tensor.fill_(torch.nan)
        parts = []
        for n, (count, length) in enumerate(zip(queries, lengths, strict=True)):
            q, (k, v), past = (
                normal(backend, count, heads, size),
                normal(backend, 2, length, key_heads, size),
                length - count,
            )
            if causal:
                slots = slots_of(batch, n, page_tokens)
                kv_cache.tensor[0, :, slots[:past]] = on(backend, torch.stack([k[:past], v[:past]]))
                batch.kv_slots[batch.query_starts[n] : batch.query_starts[n + 1]] = slots[past:]
            parts.append((q, k[past:], v[past:], plain_attention(q, k, v, causal, window)))
        *given, expected = map(torch.cat, zip(*parts, strict=True))
        attention = backend.kernels.attention(batch, kv_cache)
        backend.inputs.send()
        assert_near(attention(0, *(on(backend, x) for x in given), 0.3, window), expected)


def test_weight_only_int8_multiplies_by_its_rounded_weights(triton_backend):
    backend = triton_backend
    for draw in draws(backend):
        inputs, outputs = draw.randint(3, 600), draw.randint(1, 100)
        weight, bias = normal(backend, outputs, inputs), draw.choice([None, normal(backend, outputs)])
        weight[0] = 0
        matrix = backend.kernels.int8_matrix(on(backend, weight), on(backend, bias), None)
        assert ((matrix.dense() - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
        for rows in (1, 16, 70, 257):
            x = normal(backend, rows, inputs)
            assert_near(matrix(on(backend, x)), F.linear(x, matrix.dense(), bias))


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
@pytest.mark.parametrize(("name", "dtype"), [*TRITON, ("torch", "float32")])
def test_grouped_weights_multiply_as_their_equation(name, dtype, code):
    backend = make_backend(name, dtype)
    torch.manual_seed(0)
    # Groups of each block's size, one group, and groups that no block divides.
    for n, (inputs, size, rows) in enumerate(
        [(300, 128, 1), (75, 32, 17), (131, 131, 16), (50, 12, 2), (64, 32, 257)]
    ):
        outputs, groups = 5 if n > 2 else 35, torch.arange(inputs) // size
        groups = groups[torch.randperm(inputs)] if n % 2 else groups
        codes = torch.randint(16 if code is Code.INT4 else 256, (outputs, inputs), dtype=torch.uint8)
        zeros = codes[:, : groups.max() + 1] * (code is not Code.FP8)
        if code is Code.FP8:
            codes[codes & 127 == 127] = 0  # NaN
        values = (codes.view(torch.float8_e4m3fn) if code is Code.FP8 else codes).float()
        scales = (torch.rand(zeros.shape) / values.max()).to(getattr(torch, DTYPES[n % len(DTYPES)]))
        expected = ((values - zeros[:, groups]) * scales[:, groups]).to(scales.dtype).float()
        x, bias = normal(backend, rows, inputs), normal(backend, outputs) if n % 2 else None
        weight = GroupedWeight.pack(code, codes, zeros, scales, size, groups).to(backend.device)
        matrix = backend.kernels.grouped_matrix(weight, on(backend, bias))
        assert torch.equal(matrix.dense(), expected)
        assert_near(matrix(on(backend, x)), F.linear(x, expected, bias))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("kind", [Activation.SILU, Activation.GELU, Activation.GELU_TANH])
def test_gated_activations(triton_backend, kind):
    x = normal(triton_backend, 3, 2 * 1100) * 4
    x[0, :2] = torch.tensor([-200, 200])
    gate, up = x.chunk(2, dim=1)
    expected = [F.silu(gate), F.gelu(gate), F.gelu(gate, approximate="tanh")][kind] * up
    actual = pointwise.activate(on(triton_backend, x), kind, gated=True)
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=TOLERANCES[actual.dtype], atol=1e-3)
