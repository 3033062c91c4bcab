#!/usr/bin/env python3
"""Builds the GPU programs, and packs the kit that links and runs them on a GPU's host."""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
LIMIT_MIB = 50

# The kit's programs, and what takes their place on the emulation.
PROGRAMS = {
    "gpu_bench": "emulated_gpu_bench",
    "gpu_tests": "emulated_tests",
    "cuda_loop": "emulated_cuda_loop",
    "layers_gpu_tests": "layers_emulated_tests",
    "ranks_gpu_tests": "emulated_ranks_tests",
    "nccl_tests": "emulated_nccl_tests",
}

# The host can compile these again, since they include nothing but the project's headers and CUDA's.
KERNELS = [
    path.relative_to(ROOT)
    for folder in ("tensor", "comm", "optimizer", "layers", "tests")
    for path in sorted((ROOT / folder).rglob("cuda/*.cu"))
]

# The C and C++ runtimes, OpenMP's and NVIDIA's libraries have to be the host's own.
HOSTS_OWN = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|gomp|cu\w+|nccl|nv\w+)[.]")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def kernel_of(object_file: str) -> Path | None:
    """The source of an object, if it is among KERNELS."""
    # CMake puts objects in a folder TARGET.dir, beside the CMakeLists.txt that names their sources.
    path = re.sub(r"CMakeFiles/\w+[.]dir/", "", object_file)
    return next((kernel for kernel in KERNELS if re.search(rf"(^|/){kernel}([.]cpp)?[.]o$", path)), None)


class Packer:
    def __init__(self, build: Path, kit: Path) -> None:
        self.build = build
        self.kit = kit
        self.host = kit / "host"
        self.kernels: dict[Path, str] = {}  # each one's object

    def ninja(self, *arguments: str) -> str:
        return output_of("ninja", "-C", self.build, "-t", *arguments)

    def cached(self, variable: str) -> str:
        found = re.search(rf"^{variable}:\w+=(.*)", (self.build / "CMakeCache.txt").read_text(), re.MULTILINE)
        return found[1] if found else ""

    def split_inputs(self, target: str) -> list[str]:
        """Notes the kernels among the files that a program or an archive is made of, and returns the rest."""
        rest = []
        inputs = self.ninja("query", target).split("outputs:")[0]
        for file in re.findall(r"^    (?:\| )?([^|\s].*)$", inputs, re.MULTILINE):
            if kernel := kernel_of(file):
                self.kernels[kernel] = file
            else:
                rest.append(file)
        return rest

    def add_archive(self, archive: str) -> None:
        destination = self.host / "archives" / Path(archive).name
        if destination.exists() or HOSTS_OWN.match(destination.name):
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        if Path(archive).is_absolute():
            copy(Path(archive), destination)
        else:
            members = [self.build / file for file in self.split_inputs(archive)]
            output_of("ar", "qcs", destination, *members)

    def add_program(self, name: str, target: str) -> None:
        for index, file in enumerate(self.split_inputs(f"bin/{target}")):
            if file.endswith(".o"):
                copy(self.build / file, self.host / "programs" / name / f"{index:02}-{Path(file).name}")
            elif file.endswith(".a"):
                self.add_archive(file)
        for soname, path in re.findall(r"(\S+) => (/\S+)", output_of("ldd", self.build / "bin" / target)):
            if not HOSTS_OWN.match(soname):
                copy(Path(path), self.host / "lib" / soname)

    def add_kernel(self, kernel: Path, object_file: str) -> None:
        """With its sources' checksums, by which the host knows whether the object is still theirs."""
        listing = self.ninja("deps", object_file)
        included = {(self.build / file).resolve() for file in map(str.strip, listing.splitlines())}
        lines = []
        for source in sorted(included):
            if source.is_file() and source.is_relative_to(ROOT) and not source.is_relative_to(self.build):
                name = source.relative_to(ROOT)
                copy(source, self.kit / "src" / name)
                lines.append(f"{hashlib.sha256(source.read_bytes()).hexdigest()}  {name}\n")
        copy(self.build / object_file, self.host / "kernels" / f"{kernel}.o")
        (self.host / "kernels" / f"{kernel}.sha256").write_text("".join(lines))

    def add_libtorch_test(self) -> None:
        """The host compiles it against its own PyTorch."""
        shutil.copytree(ROOT / "include", self.kit / "src/include", dirs_exist_ok=True)
        copy(ROOT / "tests/torch/cuda_test.cpp", self.kit / "src/tests/torch/cuda_test.cpp")
        headers = output_of("pkg-config", "--variable=includedir", "gtest").strip()
        shutil.copytree(Path(headers) / "gtest", self.host / "include/gtest")

    def add_python_package(self) -> None:
        """The wheel that tools/dev/python.sh has built, pytest, and the tests that need no checkout."""
        folder = self.kit / "python"
        shutil.copytree(ROOT / "build-wheel/dist", folder / "wheels")
        output_of(
            ROOT / "build-python/bin/python", "-m", "pip", "download", "--dest", folder / "wheels", "pytest"
        )
        left_out = shutil.ignore_patterns("__pycache__", "docs_test.py", "example_test.py", "package_test.py")
        shutil.copytree(ROOT / "tests/python", folder / "tests", ignore=left_out)
        shutil.copy(ROOT / "tools/bench/python_step.py", folder)

    def write_settings(self, emulated: bool) -> None:
        architectures = self.cached("CMAKE_CUDA_ARCHITECTURES")
        (self.kit / "settings.cmake").write_text(
            f"set(EMULATED {emulated})\nset(CMAKE_CUDA_ARCHITECTURES {architectures})\n"
        )

    def pack(self, targets: dict[str, str], emulated: bool) -> None:
        shutil.rmtree(self.kit, ignore_errors=True)
        shutil.copytree(ROOT / "tools/dev/gpu_kit/kit", self.kit)
        for file in ROOT / "LICENSE", ROOT / "cmake/nvcc_options.txt":
            shutil.copy(file, self.kit)
        shutil.copytree(ROOT / "tests/data", self.host / "data")
        for name, target in targets.items():
            self.add_program(name, target)
        for kernel, object_file in self.kernels.items():
            self.add_kernel(kernel, object_file)
        self.add_libtorch_test()
        self.write_settings(emulated)
        with tarfile.open(self.kit / "host.tar.gz", "w:gz", compresslevel=2) as archive:
            archive.add(self.host, "host")
        shutil.rmtree(self.host)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the tests, configured for Ninja")
    parser.add_argument("kit", type=Path, help="the folder to write; an earlier kit there is replaced")
    parser.add_argument("--emulated", action="store_true", help="pack the programs of the emulated GPU")
    parser.add_argument("--no-build", action="store_true", help="take the programs as they are")
    parser.add_argument(
        "--wheel", action="store_true", help="add the wheel in build-wheel/dist and its tests"
    )
    options = parser.parse_args()
    if options.kit.exists() and not (options.kit / "stages").is_dir():
        parser.error(f"{options.kit} exists, and is not a kit")

    packer = Packer(options.build.resolve(), options.kit.resolve())
    known = set(re.findall(r"^(\w+): phony", packer.ninja("targets", "all"), re.MULTILINE))
    wanted = {name: twin if options.emulated else name for name, twin in PROGRAMS.items()}
    targets = {name: target for name, target in wanted.items() if target in known}
    if "gpu_bench" not in targets:
        parser.error(f"{options.build} has no GPU programs: configure it with nvcc on the PATH")
    for name in wanted.keys() - targets.keys():
        print(f"The kit lacks {name}, since CMake did not find what that needs")
    build = ["cmake", "--build", options.build, "--target", *targets.values()]
    if not options.no_build and subprocess.call(build) != 0:
        return 1
    packer.pack(targets, options.emulated)
    if options.wheel:
        packer.add_python_package()

    size_mib = sum(file.stat().st_size for file in options.kit.rglob("*")) / 2**20
    print(
        f"{options.kit} takes {size_mib:.0f} MiB of the {LIMIT_MIB} allowed. Start its run.sh beside a GPU."
    )
    return 0 if size_mib < LIMIT_MIB else 1


if __name__ == "__main__":
    sys.exit(main())
