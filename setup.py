"""Builds the CPU kernels. If that fails the install goes on, and XLA does their work."""

from pathlib import Path

import jaxlib
from setuptools import Extension, setup

SOURCES = Path("specdec_jax/kernels/csrc")

setup(
    ext_modules=[
        Extension(
            # Outside the package, so that `python decode.py` finds the installed binary even
            # though the checkout shadows the installed package.
            "_specdec_kernels",
            sources=sorted(str(path) for path in SOURCES.glob("*.cc")),
            depends=sorted(str(path) for path in SOURCES.glob("*.h")),
            language="c++",
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                # Only the multiply-adds that the source spells out are fused, so that every
                # tile shape rounds alike.
                "-ffp-contract=off",
                "-isystem",
                str(Path(jaxlib.__path__[0]) / "include"),
            ],
            optional=True,
        )
    ]
)
