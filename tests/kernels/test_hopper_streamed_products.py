import pytest

from combs_jax.kernels.dispatch import has_kernels
from combs_jax.kernels.hopper.streamed_products import streamed_products
from combs_jax.kernels.hopper.tilings import DEPTH, SHARED_BYTES, choose_stream
from tests.kernels.references import check_products

LARGE = pytest.mark.skipif(not has_kernels(), reason="too large to interpret")


@pytest.mark.parametrize(
    ("rows", "width", "outs", "options"),
    [
        (17, 384, [40, 16, 16], {"bias": True}),
        (64, 1024, [24], {"onto": True}),
        (72, 1152, [24, 24], {"gate": "gelu_tanh"}),
        pytest.param(64, 4096, [4096, 1024, 1024], {}, marks=LARGE),
        pytest.param(33, 3584, [18944, 18944], {"gate": "silu"}, marks=LARGE),
        pytest.param(128, 8192, [2048], {"onto": True, "bias": True}, marks=LARGE),
        pytest.param(50, 896, [32776], {}, marks=LARGE),
    ],
)
def test_against_float64(interpret, rows, width, outs, options):
    check_products(
        lambda *args: streamed_products(*args, interpret), rows, width, outs, ["dense"] * len(outs), **options
    )


@pytest.mark.parametrize("rows", [17, 64, 128])
@pytest.mark.parametrize("width", [128, 896, 4096, 28672])
@pytest.mark.parametrize("outs", [[8], [4096], [262208], [8192, 1024, 8], [28672, 28672]])
def test_every_stream_covers_its_width_and_fits(rows, width, outs):
    members = 2 if len(outs) == 2 else 1
    tile, splits, stages = choose_stream(rows, width, outs, members == 2)
    assert tile <= min(outs)
    assert width % (DEPTH * splits) == 0
    assert stages * 2 * DEPTH * (max(rows, 64) + members * tile) <= SHARED_BYTES
