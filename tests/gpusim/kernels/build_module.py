"""Compiles the source in a simulated cubin with g++. The driver runs this once for each module.

Usage: build_module.py CUBIN STEM. Writes STEM.so, then STEM.kernels with a line for each kernel:
its name, thread limit, registers and shared bytes, and the offset and size of each parameter.
"""

import os
import re
import subprocess
import sys

import cubin

HERE = os.path.dirname(os.path.abspath(__file__))
COMPILE = [
    *("g++", "-std=c++20", "-O2", "-march=native", "-w", "-fpermissive", "-pipe"),
    *("-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fno-exceptions"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-nostdlib", "-Wl,-z,defs"),
    *("-D__CUDACC__", "-D__CUDA_ARCH__=900", "-I", HERE, "-include", "prelude.hpp"),
]
# These slow a kernel down, so they are kept for modules that may load several words at once.
CHECK_ALIGNMENT = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
WIDE_ACCESS = re.compile(r"\b(?:(?:float|double|u?int|uchar)[24]|__align__|alignas)\b")

COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
DYNAMIC_SHARED = re.compile(
    r"extern\s+__shared__\s+(?:__align__\s*\([^;]*\)\s*)?([^;]+?)\s*\b(\w+)\s*\[\s*\]\s*;"
)
VOLATILE_MEMORY = re.compile(r"\bvolatile\b[\w\s]*(?:\*\s*\w+\s*[=,)]|\*\s*\)|\[)")
# The one instruction of inline assembly that is modelled, with one float for both halves.
TO_BF16_PAIR = re.compile(
    r'asm\("cvt\.rn\.bf16x2\.f32 %0, %1, %1;" : "=r"\((\w+)\) : "f"\((\w+)\)\);'
)
# The last steps of PyCUDA's reductions, which have no branches and count on lock step.
PYCUDA_WARP_TAIL = "volatile out_type *smem = sdata;"


def translate(source: str) -> str:
    """Rewrite what no macro in the prelude can."""
    source = COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), source)
    source = TO_BF16_PAIR.sub(r"\1 = gpusim::bf16_bits(\2) * 0x10001u;", source)
    source = source.replace(PYCUDA_WARP_TAIL, "gpusim::LockStep<out_type> smem{sdata};")
    if "__shared__" in source and "__syncwarp" not in source and VOLATILE_MEMORY.search(source):
        sys.exit(
            "gpusim: this module has volatile and shared memory but no __syncwarp, "
            "and warps that run in lock step are not modelled"
        )
    return DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)gpusim::kDynamicSharedAddress;", source)


def address_of(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return f"&::{symbol}"
    signature = subprocess.check_output(["c++filt", symbol], text=True).strip()
    name, _, parameters = signature.removeprefix("void ").rpartition("(")
    return f"static_cast<void (*)({parameters}>(&::{name})"


def entry_table(kernels: list[cubin.Kernel]) -> str:
    entries = []
    for kernel in kernels:
        slots = "".join(f", gpusim::Slot<{offset}, {size}>" for offset, size in kernel.parameters)
        entries.append(f"gpusim::entry<{address_of(kernel.name)}{slots}>,\n")
    table = '__attribute__((visibility("default"))) gpusim::KernelEntry gpusim_entries[]'
    return f"\n{table} = {{\n{''.join(entries)}nullptr}};\n"


def describe(kernel: cubin.Kernel) -> str:
    numbers = [kernel.max_threads, kernel.registers, kernel.shared_bytes]
    numbers += [number for parameter in kernel.parameters for number in parameter]
    return " ".join([kernel.name, *map(str, numbers)]) + "\n"


def main(cubin_path: str, stem: str) -> None:
    with open(cubin_path, "rb") as file:
        image = file.read()
    kernels = cubin.read_kernels(image)
    source = translate(cubin.attached_source(image))
    draft = f"{stem}.{os.getpid()}"  # Another process may be building the same module.
    checks = CHECK_ALIGNMENT if WIDE_ACCESS.search(source) else []
    command = [*COMPILE, *checks, "-x", "c++", "-", "-o", draft, "-lm", "-lc", "-lgcc"]
    if subprocess.run(command, input=(source + entry_table(kernels)).encode()).returncode != 0:
        sys.exit("gpusim: this module uses something that the simulator's prelude lacks")
    os.replace(draft, f"{stem}.so")
    with open(draft, "w") as file:
        file.writelines(map(describe, kernels))
    os.replace(draft, f"{stem}.kernels")


if __name__ == "__main__":
    main(*sys.argv[1:])
