"""The instruction sets that this processor may lack, as far as they can be run without it."""

import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SOURCES = TESTS.parents[1] / "specdec_jax/kernels/csrc"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compile", "emulator"),
    [
        (
            "neon",
            ["aarch64-linux-gnu-g++", "-O3", "-static", "-DISA=kNeon", SOURCES / "isa_neon.cc"],
            ["qemu-aarch64"],
        ),
        ("wide", ["g++", "-O1", "-DWIDE", "-DISA=kWide"], []),
    ],
)
def test_matches_scalar_arithmetic(name, compile, emulator, tmp_path):
    for tool in (compile[0], *emulator):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    program = tmp_path / "check"
    flags = ["-std=c++17", "-ffp-contract=off", "-w", f"-I{SOURCES}", "-o", program]
    subprocess.run([*compile, *flags, TESTS / "isa_check.cc"], check=True)
    assert subprocess.check_output([*emulator, program], text=True) == f"{name} matches\n"
