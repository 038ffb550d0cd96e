"""The CPU's matrix products against their plain equations, on sizes that are not multiples of anything."""

import random

import pytest
import torch
import torch.nn.functional as F

from loramux.engine.kernels.cpu import library as kernels
from loramux.engine.kernels.cpu.matrices import CpuFloat, CpuInt8
from loramux.engine.quant import int8

SEEDS = range(12)


@pytest.fixture(autouse=True)
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def int8_matrix(kind, weight, bias, columns):
    if kind in kernels.available():
        return CpuInt8(weight, bias, columns, kernels.available()[kind])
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
        matrix = CpuInt8(weight, None, torch.tensor([2]), kernels.available()[build], sample)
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
    matrix = CpuInt8(weight, None, columns, kernels.available()[build], x[:50])
    plain = int8.OneDnnInt8(weight, None, columns)
    error, plain_error = ((each(x[50:]) - F.linear(x[50:], weight)).norm() for each in (matrix, plain))
    assert error < 1.1 * plain_error


@pytest.mark.parametrize("kind", ["onednn", "int_mm", *kernels.available()])
def test_int8_takes_weights_and_samples_that_are_all_zero(kind):
    weight, bias, x = torch.zeros(20, 40), torch.randn(20), torch.randn(3, 40)
    assert int8_matrix(kind, weight, bias, torch.tensor([2]))(x).equal(bias.expand(3, 20))
    if kind in kernels.available():
        matrix = CpuInt8(torch.eye(40), None, torch.tensor([2]), kernels.available()[kind], x * 0)
        torch.testing.assert_close(matrix(x), x, rtol=0, atol=0.05)


@pytest.mark.parametrize("build", list(kernels.available()))
def test_the_float_kernel_is_right_and_gives_a_row_the_same_bits_in_any_batch(build):
    for seed in SEEDS:
        torch.manual_seed(seed)
        draw = random.Random(seed)
        inputs, outputs = draw.choice([3, 64, 191, 3000]), draw.choice([1, 6, 64, 130])
        weight, bias, x = (
            torch.randn(outputs, inputs),
            draw.choice([None, torch.randn(outputs)]),
            torch.randn(90, inputs),
        )
        matrix = CpuFloat(weight, bias, kernels.available()[build])
        alone = torch.stack([matrix(row) for row in x])
        torch.testing.assert_close(alone, F.linear(x, weight, bias), rtol=1e-4, atol=1e-3)
        for rows in (*range(1, 15), 90):
            assert matrix(x[:rows]).equal(alone[:rows]), (seed, rows)
