"""Has g++ compare our ctypes signatures and constants with NVIDIA's headers."""

import ctypes
import subprocess
from pathlib import Path

from caffe_facade.backends.cuda import nccl
from tests.gpusim.locations import find_toolkit

SAME_KINDS = """
#include <cstdint>
#include <type_traits>
template <class T> using Kind = std::conditional_t<
    std::is_pointer_v<T>, void*, std::conditional_t<std::is_enum_v<T>, int,
    std::conditional_t<std::is_same_v<T, long long>, int64_t, T>>>;
template <class R, class... A> auto kinds(R (*)(A...)) -> Kind<R> (*)(Kind<A>...);
"""
KINDS = {None: "void", ctypes.c_void_p: "void*", ctypes.c_char_p: "void*", ctypes.c_int: "int"}
KINDS |= {ctypes.c_int64: "int64_t", ctypes.c_size_t: "size_t", nccl._UniqueId: "ncclUniqueId"}


def one_overload(name, count, position, kind):
    """An expression for the function of that name whose argument at `position` is of that kind."""
    types = [kind if n == position else f"A{n}" for n in range(count)]
    free = ", ".join(f"class A{n}" for n in range(count) if n != position)
    return f"[]<class R, {free}>(R (*f)({', '.join(types)})) {{ return f; }}({name})"


def check_against(header, signatures, constants, overloaded=()):
    """`overloaded` has, by name, the position and kind of an argument that C's function has."""
    claims = [f"{name} == {value}" for name, value in constants.items()]
    for name, (result, *arguments) in signatures.items():
        if name in overloaded:
            name = one_overload(name, len(arguments), *overloaded[name])
        pointer = f"{KINDS[result]} (*)({', '.join(map(KINDS.get, arguments))})"
        claims.append(f"std::is_same_v<decltype(kinds({name})), {pointer}>")
    Path("claims.cpp").write_text(SAME_KINDS + "".join(f"static_assert({c});\n" for c in claims))
    toolkit = find_toolkit(str(header))
    command = ["g++", "-std=c++20", "-fsyntax-only", "-include", toolkit / header]
    command += [f"-I{toolkit}/include", f"-I{toolkit}/include/cccl"]
    result = subprocess.run([*command, "claims.cpp"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
