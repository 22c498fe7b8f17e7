"""Build the kernels: one source, one extension module for each instruction set."""

import os
import shutil
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("fastglm/_kernels")


class BuildWithVectors(build_ext):
    """On Windows prefer clang-cl: Microsoft's compiler has no vector types, so its kernels are scalar."""

    def build_extensions(self) -> None:
        if self.compiler.compiler_type == "msvc" and (clang := shutil.which("clang-cl")):
            self.compiler.initialize()
            self.compiler.cc = clang
            for extension in self.extensions:
                extension.extra_compile_args = [f"/clang:{flag}" for flag in extension.extra_compile_args]
        super().build_extensions()


# For the sanitisers: bounds checks, and a single build whose vectors and optimisation CFLAGS choose.
is_checked = "FASTGLM_CHECKED" in os.environ
optimisation = [] if is_checked else ["-O3", "-g0"]
instruction_sets: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith(("x86_64", "amd64")) and not is_checked:
    instruction_sets |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]}

extensions = [
    Extension(
        f"fastglm._kernels.{name}",
        [str(KERNELS / f"{name}.pyx")],
        include_dirs=[str(KERNELS)],
        depends=[str(KERNELS / "simd.h")],
        extra_compile_args=[*optimisation, "-fno-math-errno", "-fno-wrapv", *flags],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
    )
    for name, flags in instruction_sets.items()
]
directives = {
    "boundscheck": is_checked,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}
setup(
    ext_modules=cythonize(
        extensions, language_level=3, include_path=[str(KERNELS)], compiler_directives=directives
    ),
    cmdclass={"build_ext": BuildWithVectors},
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"parallel": len(extensions)}},
)
