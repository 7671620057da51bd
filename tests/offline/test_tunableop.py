"""TunableOp's CSVs."""

import codecs

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import amdtune
from amdtune.offline import tunableop
from amdtune.offline.inventory import NotOurs
from amdtune.ops import describe, key_of
from amdtune.ops.gemm import LINEAR, MATMUL
from tests.cli.helpers import FUZZ, batches_of

UNFUSED = "GemmTunableOp_Half_TN,tn_96_64_48_ld_48_48_96\n"


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("row", "op", "args"),
    [
        ("GemmTunableOp_Half_TN,tn_50_16_24,Gemm_Hipblaslt_TN_572,0.02", LINEAR, (half(16, 24), half(50, 24), None)),
        ("GemmAndBiasTunableOp_Half_TN,tn_48_32_24_ld_24_24_48", LINEAR, (half(2, 16, 24), half(48, 24), half(48))),
        (
            "GemmTunableOp_Half_NN,nn_40_8_16_ld_40_16_40,BLAS_PARAMS: - { a: 1, b }",
            MATMUL,
            (half(8, 16), half(16, 40), None),
        ),
        ("GemmTunableOp_Half_NT,nt_64_32_8_ld_64_64_64", MATMUL, (half(8, 64)[:, :32].t(), half(8, 64), None)),
        (
            "GemmTunableOp_Half_TN,tn_64_1_8_ld_8_8_64,Gemm_Rocblas_-1140856325,0.1",
            LINEAR,
            (half(1, 1, 8), half(64, 8), None),
        ),
        (
            "GemmStridedBatchedTunableOp_Half_TN,tn_12_16_8_B_3_ld_8_8_12",
            MATMUL,
            (half(3, 16, 8), half(3, 12, 8).mT, None),
        ),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_8_16_12_B_3", MATMUL, (half(3, 16, 12), half(3, 12, 8), None)),
    ],
)
def test_a_tunableop_row_has_the_key_of_the_call_that_wrote_it(tmp_path, row, op, args):
    path = tmp_path / "tunableop.csv"
    path.write_bytes(codecs.BOM_UTF8 + f"Validator,PT_VERSION,2.5.0\r\n\r\n{row}\r\n".encode())
    (call,) = tunableop.read(path, pytest.fail)
    assert key_of(call) == key_of(describe(op, args))


def heads(tokens):
    """Cut from one projection, as attention does."""
    return half(1, tokens, 6 * 16).view(1, tokens, 6, 16).transpose(1, 2)


@pytest.mark.parametrize(
    ("row", "op", "args"),
    [
        ("GemmTunableOp_Half_TN,tn_96_64_48_ld_48_48_96", LINEAR, (half(2, 32, 48), half(96, 48), half(96))),
        ("GemmTunableOp_Half_NN,nn_96_64_48_ld_96_48_96", MATMUL, (half(64, 48), half(48, 96), half(96))),
        *(
            (
                "GemmStridedBatchedTunableOp_Half_TN,tn_40_32_16_B_6_ld_16_16_40",
                MATMUL,
                (half(*batch, 32, 16), half(*batch, 40, 16).mT, None),
            )
            for batch in [(1, 6), (2, 3), (3, 2), (6, 1)]
        ),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_40_32_16_B_6_ld_96_96_40", MATMUL, (heads(32), heads(40).mT, None)),
        (
            "GemmStridedBatchedTunableOp_Half_NN,nn_16_32_40_B_6_ld_96_40_16",
            MATMUL,
            (half(1, 6, 32, 40), heads(40), None),
        ),
    ],
)
def test_so_has_one_of_its_other_origins(tmp_path, row, op, args):
    (path := tmp_path / "tunableop.csv").write_text(row)
    (call,) = tunableop.read(path, pytest.fail)
    assert key_of(describe(op, args)) in map(key_of, tunableop.other_origins(call))


def test_tunableop_scaled_rows_and_bad_rows(tmp_path):
    path, bad = tmp_path / "tunableop.csv", []
    path.write_text(
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_BFloat16_TN,tn_64_8_32_ld_32_32_64_rw_1_bias_BFloat16\n"
        "GemmTunableOp_c10::complex<float>_NN,nn_1_2_3\n"
        "GemmTunableOp_Half_TN,tn_64_8\n"
        "GemmTunableOp_Half_TN,tn_64_8_32_ld_8_32_64\n"
        "GemmTunableOp_Half_TN,tn_0_8_32\n"
    )
    call, _ = tunableop.read(path, bad.append)
    assert ", ".join(map(str, call.args)) == (
        "float8_e4m3fnuz[8,32], float8_e5m2fnuz[32,64 order=1.0], float32[8,1], float32[1,64], bfloat16[64], None, "
        "torch.bfloat16, False"
    )
    causes = ["complex", "malformed", "leading dimension", "empty"]
    assert [(line.number, cause in line.cause) for line, cause in zip(bad, causes, strict=True)] == [
        (n, True) for n in range(2, 6)
    ]


def test_tuning_a_tunableop_file_makes_its_call_a_hit(cli, tmp_path, results):
    path = tmp_path / "tunableop_untuned0.csv"
    path.write_text(text := "GemmAndBiasTunableOp_Half_TN,tn_3072_1024_768_ld_768_768_3072\n" + UNFUSED)
    assert str(results) in cli("tune", path, "--device", "cpu", "--backends", "stock")[0]
    with amdtune.tuned(on_miss="error") as scope:
        F.linear(half(8, 128, 768).zero_(), half(3072, 768).zero_(), half(3072).zero_())
        F.linear(half(2, 32, 48).zero_(), half(96, 48).zero_(), half(96).zero_())
    assert scope.report().rows[0].backend == "stock"
    assert path.read_text() == text


PIECES = [
    "GemmTunableOp",
    "ScaledGemmTunableOp",
    "GemmStridedBatchedTunableOp",
    "_Half",
    "_Float8_e5m2",
    "_TN",
    ",tn",
    ",nt",
]
PIECES += [
    "_8",
    "_0",
    "_1",
    "_" + "9" * 18,
    "_B",
    "_ld",
    "_rw_1",
    "_bias_None",
    "\n",
    "\r",
    '"',
    "\0",
    "é",
    "Validator",
]


@FUZZ
@given(st.lists(st.sampled_from(PIECES), max_size=16), st.integers(0, 60))
def test_fuzzed_tunableop_files_get_a_message_and_no_crash(tmp_path, pieces, cut):
    path, bad = tmp_path / "fuzzed.csv", []
    text = "GemmTunableOp_Half_TN,tn_64_8_32_ld_32_32_64"[:cut] + "".join(pieces)
    path.write_bytes(text.encode())
    try:
        calls = tunableop.read(path, bad.append)
    except NotOurs:
        return
    assert calls or bad or "Validator" in text
    assert all(line.cause for line in bad)
    batches_of(calls)
    batches_of({other: 0 for call in calls for other in tunableop.other_origins(call)})
