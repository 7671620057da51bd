"""The Composable Kernel binding, built by hipcc and run against the real library on a stand-in for a device."""

import functools
import subprocess
from pathlib import Path

import pytest

from amdtune.backends.ck import binding, toolchain
from tests.backends import c_declarations as c

MODELS = "sdxl", "hunyuan", "wan", "opt"


@pytest.fixture(scope="module")
def found(hipcc, on_pretend_device):
    hipcc.require("ck/ck.hpp")
    return functools.cache(functools.partial(on_pretend_device, "ck"))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_cks_own_check_accepts_the_vaes_shapes_and_its_kernels_launch(arch, found):
    of_models = {case: line["names"] for case, line in found(arch).items() if case.split("-")[1].startswith(MODELS)}
    assert len(of_models) == 21
    assert {case for case, names in of_models.items() if not names} == set()
    assert all(name.startswith(("conv:Device", "norm:Device")) for names in of_models.values() for name in names)


def test_names_are_unique_and_hold_from_one_process_to_the_next(found, on_pretend_device):
    first, second = found("gfx1100"), on_pretend_device("ck", "gfx1100")
    assert all(len(set(line["names"])) == len(line["names"]) for line in first.values())
    assert [line["names"] for line in first.values()] == [line["names"] for line in second.values()]


def test_the_problem_has_one_layout_on_both_sides(hipcc, tmp_path):
    hipcc.require("ck/ck.hpp")
    source = toolchain.SOURCE.read_text()
    declaration = source[source.index("struct Problem") : source.index("namespace {")]
    hipcc(
        "-fsyntax-only", c.write(tmp_path / "c.cpp", "cstdint", [declaration, *c.struct("Problem", binding.CProblem)])
    )


def test_the_binding_describes_channels_last_as_cks_own_helpers_do(hipcc, tmp_path):
    hipcc.require("ck/library/utility/convolution_host_tensor_descriptor_helper.hpp")
    tools, program = toolchain.find(), tmp_path / "strides"
    source = ["-x", "hip", "--offload-host-only", "--offload-arch=gfx942", Path(__file__).with_name("ck_strides.cpp")]
    libraries = [f"-L{tools.instances.parent}", "-ldevice_conv_operations", "-lutility"]
    hipcc(*source, f"-I{toolchain.SOURCE.parent}", *libraries, "-o", program)
    assert subprocess.run([program]).returncode == 0
