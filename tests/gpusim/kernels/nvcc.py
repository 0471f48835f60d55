"""Runs the real nvcc, and attaches its source to a cubin. Usage: nvcc.py REAL_NVCC ARGUMENT..."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cubin

# The prelude stands in for these. Any other system or toolkit header is refused.
COVERED_HEADERS = """
    assert.h cassert cfloat climits cmath cstddef cstdint cstdio cstdlib cuda.h cuda_runtime.h
    device_launch_parameters.h float.h limits.h math.h stddef.h stdint.h stdio.h stdlib.h
    surface_functions.h
"""
MACROS = ["__CUDACC__", "__NVCC__", "__CUDA_ARCH__=900", "__CUDACC_VER_MAJOR__=13"]


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-I", "--include-path", action="append", default=[])
    parser.add_argument("-D", "--define-macro", action="append", default=[])
    parser.add_argument("-o", "--output-file")
    return parser.parse_known_args(arguments)


def self_contained(source: Path, options: argparse.Namespace) -> str:
    """The source with its own headers pasted in, since they may be gone when it is loaded."""
    with tempfile.TemporaryDirectory() as covered:
        for header in COVERED_HEADERS.split():
            Path(covered, header).touch()
        command = ["g++", "-E", "-P", "-w", "-nostdinc", "-x", "c++", str(source)]
        command += [f"-I{folder}" for folder in [*options.include_path, covered]]
        command += [f"-D{macro}" for macro in [*MACROS, *options.define_macro]]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"gpusim: a header of this source is not modelled\n{result.stderr}")
    return f'#include "prelude_nvcc.hpp"\n{result.stdout}'


def main(real_nvcc: str, *arguments: str) -> None:
    if not {"--cubin", "-cubin"}.intersection(arguments):
        os.execv(real_nvcc, [real_nvcc, *arguments])
    if status := subprocess.run([real_nvcc, *arguments]).returncode:
        sys.exit(status)
    options, others = parse(list(arguments))
    (source,) = (Path(argument) for argument in others if argument.endswith(".cu"))
    output = Path(options.output_file or f"{source.stem}.cubin")
    output.write_bytes(cubin.attach_source(output.read_bytes(), self_contained(source, options)))


if __name__ == "__main__":
    main(*sys.argv[1:])
