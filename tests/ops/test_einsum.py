"""An einsum of two operands reaches the candidates of `matmul`, and is otherwise as in stock."""

import random

import pytest
import torch

import amdtune
from amdtune.cache import results_at
from amdtune.ops.einsum import contraction
from tests.fakes import only_row


def random_einsums(count):
    draw = random.Random(0)
    for _ in range(count):
        sizes = {label: draw.choice([1, 2, 2, 3, 3]) for label in "abZd."}
        terms = [draw.sample(list(sizes), draw.randint(1, 5)) for _ in range(2)]
        shared = [label for label in terms[0] if label in terms[1] and draw.random() < 0.6]
        output = [label for label in sizes if label in terms[0] + terms[1] and label not in shared]
        draw.shuffle(output)
        equation = ",".join(map("".join, terms)) + ("->" + "".join(output)) * (draw.random() < 0.85)
        dims = [[label for label in term for _ in range(draw.randint(0, 2) if label == "." else 1)] for term in terms]
        shapes = [[draw.choice([sizes[label]] * 12 + [1, 4]) for label in each] for each in dims]
        yield equation.replace(".", "..."), *map(torch.randn, shapes)


def test_the_product_is_arranged_as_in_torch():
    products = 0
    for equation, *operands in random_einsums(3000):
        if plan := contraction(equation, *[operand.shape for operand in operands]):
            products += 1
            result = plan.result(torch.bmm(plan.left.of(operands), plan.right.of(operands)))
            expected = torch.einsum(equation, *operands)
            torch.testing.assert_close(result, expected)
            assert result.squeeze().stride() == expected.squeeze().stride(), equation
    assert products > 500


def test_both_modes_give_it_one_key(fakes, results):
    query, key = torch.randn(2, 5, 3, 8), torch.randn(2, 7, 3, 8)
    for intercept in ("function", "dispatch"):
        with amdtune.tuned(intercept=intercept):
            torch.einsum("bihd,bjhd->bhij", query, key)
    assert len(results_at(results).entries) == 1


@pytest.mark.parametrize("equation", ["ij,jk->iz", "ij,kj", "ij,jk->ii", "i,jk", "ij,jk- >ik", "i. ..,jk", "ij,j1", 3])
def test_what_stock_rejects_raises_its_error(equation):
    operands = torch.randn(3, 4), torch.randn(4, 5)
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.einsum(equation, *operands)
    with amdtune.tuned(), pytest.raises(expected.type) as raised:
        torch.einsum(equation, *operands)
    assert str(raised.value) == str(expected.value)


def test_gradients_and_autocast_are_stocks(fakes):
    fakes.add("matmul")
    a, b = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 5, 4)

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            out = torch.einsum("bid,bjd->jbi", a, b)
        return out, torch.autograd.grad(out.sum(), a)

    with amdtune.tuned() as scope:
        results = run()
    torch.testing.assert_close(results, run())
    assert "needs a gradient" in only_row(scope).note
