import pytest

from combs_jax.kernels.dispatch import has_kernels
from combs_jax.kernels.hopper.products import products
from combs_jax.kernels.hopper.tilings import Tiling
from combs_jax.quant import FORMATS
from tests.kernels.references import check_products

pytestmark = pytest.mark.usefixtures("threads")


def check(*shape, tiling=None, **options):
    check_products(lambda *args: products(*args, tiling), *shape, **options)


@pytest.mark.parametrize("kind", ["dense", *FORMATS])
def test_every_format(kind):
    check(3, 768, [40], [kind])


@pytest.mark.parametrize(
    ("rows", "width"), [(1, 576), (2, 896), (9, 1152), (16, 576), (33, 896), (64, 1152), (131, 64)]
)
def test_odd_shapes(rows, width):
    check(rows, width, [50], ["q5_0"], onto=True)


def test_mixed_formats_behind_a_norm():
    check(1, 2304, [48, 16, 17], ["q4_k", "dense", "q6_k"], norm=True, bias=True)


@pytest.mark.parametrize(("rows", "gate"), [(1, "silu"), (20, "gelu_tanh")])
def test_gate(rows, gate):
    check(rows, 512, [70, 70], ["q4_k", "q8_0"], norm=rows == 1, gate=gate, bias=True)


def test_a_norm_across_a_cluster():
    check(1, 1792, [70], ["q4_k"], norm=True, tiling=Tiling(2, 2, 2, 256, 2))


@pytest.mark.parametrize(
    ("rows", "outs", "kinds", "options", "tiling"),
    [
        (27, [132, 68], ["q4_k", "q6_k"], {"bias": True}, Tiling(4, 2, 1, 128, 2, True)),
        (64, [136, 136], ["q4_k", "q8_0"], {"gate": "silu", "bias": True}, Tiling(8, 1, 1, 256, 1, True)),
        (100, [131], ["q5_0"], {"onto": True}, Tiling(4, 1, 2, 128, 4, True)),
        (40, [132], ["q3_k"], {"onto": True}, Tiling(4, 1, 1, 128, 2, True)),
    ],
)
def test_warpgroups(rows, outs, kinds, options, tiling):
    check(rows, 768, outs, kinds, tiling=tiling, **options)


@pytest.mark.skipif(not has_kernels(), reason="too large to simulate")
@pytest.mark.parametrize(
    ("rows", "width", "out"),
    [(1, 14336, 4096), (5, 4096, 9001), (16, 4096, 4096), (64, 8192, 2048), (57, 3584, 4608), (250, 4096, 4096)],
)
def test_real_sizes(rows, width, out):
    check(rows, width, [out], ["q4_k"], onto=True)
