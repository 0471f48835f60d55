"""Generates, from the toolkit, the code that gives the stand-ins all of the real exports."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple


class EntryPoint(NamedTuple):
    name: str
    version: int
    symbol: str


def driver_entry_points(toolkit: Path) -> list[EntryPoint]:
    """Every ABI of every driver function, oldest first. The nth is exported as name_vn."""
    versions = defaultdict(set)
    for header in ("cudaTypedefs.h", "cudaProfilerTypedefs.h"):
        text = (toolkit / "include" / header).read_text()
        for name, version in re.findall(r"\*\s*PFN_(cu\w+)_v(\d+)\)", text):
            versions[name].add(int(version))
    return [
        EntryPoint(name, version, name if nth == 1 else f"{name}_v{nth}")
        for name in versions
        for nth, version in enumerate(sorted(versions[name]), start=1)
    ]


def driver_symbols(toolkit: Path) -> set[str]:
    declared = re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", (toolkit / "include/cuda.h").read_text())
    return {*declared, *(entry.symbol for entry in driver_entry_points(toolkit))}


def exported_by(library: Path, prefix: str) -> set[str]:
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(rf" T ({prefix}\w+)", listing))


def driver_tables(toolkit: Path, written: set[str]) -> str:
    """The tables of host/lookup.cpp, and a check of each `written` function's signature."""
    entries = driver_entry_points(toolkit)
    header = (toolkit / "include/cuda.h").read_text()
    errors = re.findall(r"^\s*(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=", header, re.MULTILINE)
    lines = ["const EntryPoint kEntryPoints[] = {"]
    lines += [f'{{"{entry.name}", {entry.version}, "{entry.symbol}"}},' for entry in entries]
    lines += ["};", "const ErrorText kErrorTexts[] = {"]
    for name in errors:
        words = name.removeprefix("CUDA_").removeprefix("ERROR_").replace("_", " ").lower()
        lines.append(f'{{{name}, "{name}", "{words}"}},')
    lines.append("};")
    lines += [
        f"static_assert(std::is_same_v<decltype(&{symbol}), PFN_{name}_v{version}>);"
        for name, version, symbol in entries
        if symbol in written
    ]
    return "\n".join(lines) + "\n"


def failing_stubs(symbols: set[str], status: int) -> str:
    return "void gpusim_report_missing(const char*);\n" + "".join(
        f'int {symbol}() {{ gpusim_report_missing("{symbol}"); return {status}; }}\n'
        for symbol in sorted(symbols)
    )


def forwarders(library: str, symbols: set[str]) -> str:
    """For functions of up to twelve arguments, each of which is an integer or a pointer."""
    parameters, arguments = (", ".join(f"{kind}a{n}" for n in range(12)) for kind in ("long ", ""))
    return f"long (*gpusim_real_{library}(const char*))({parameters});\n" + "".join(
        f"long {symbol}({parameters})"
        f' {{ return gpusim_real_{library}("{symbol}")({arguments}); }}\n'
        for symbol in sorted(symbols)
    )


def path_constants(**paths: Path) -> str:
    return "".join(
        f"constexpr char {name}[] = {json.dumps(str(path), ensure_ascii=False)};\n"
        for name, path in paths.items()
    )
