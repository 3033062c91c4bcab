# Each target does all of its own set-up. Programs land in build/bin/, and libraries in build/lib/.
# Pass more options to CMake like this: make test CMAKE_OPTIONS=-DFP8OPT_WERROR=ON
JOBS ?= $(shell nproc)
CMAKE_OPTIONS ?=
PREFIX ?= $(HOME)/.local
# In a build folder from release 1.0, that variable names a file that is gone.
CONFIGURE := cmake --log-level=WARNING -U CMAKE_PROJECT_fp8opt_INCLUDE
# Tests run side by side, so idle threads should sleep, not spin.
CTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
  ctest --output-on-failure --no-tests=error --label-exclude large --parallel $(JOBS)
# As for a build with tests: this machine's GPU, or sm_90 without one.
GPU_ARCHITECTURES = $(or $(shell nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -x '[0-9]*'),90)

.PHONY: all packages configure demo test test-python sanitize lint install package wheel reference gpu-bundle gpu-bundle-all clean
.NOTPARALLEL:

all: configure
	cmake --build --preset release --parallel $(JOBS)

packages:
	@tools/install_packages.sh build

configure: packages
	$(CONFIGURE) --preset release $(CMAKE_OPTIONS)

demo: configure
	cmake --build --preset release --parallel $(JOBS) --target train_gpt fp8opt_cli
	@examples/train_gpt/demo.py

test: all
	$(CTEST) --test-dir build

test-python: packages
	CMAKE_ARGS='$(CMAKE_OPTIONS)' CUDAARCHS=$(GPU_ARCHITECTURES) tools/dev/python.sh wheel test

sanitize: packages
	$(CONFIGURE) --preset sanitize $(CMAKE_OPTIONS)
	cmake --build --preset sanitize --parallel $(JOBS)
	UBSAN_OPTIONS=print_stacktrace=1 $(CTEST) --test-dir build-sanitize

lint:
	@tools/install_packages.sh build lint
	tools/dev/lint.sh

install: packages
	$(CONFIGURE) --preset package $(CMAKE_OPTIONS)
	cmake --build --preset package --parallel $(JOBS)
	cmake --install build-package --prefix $(PREFIX)

package:
	@tools/install_packages.sh build package
	$(CONFIGURE) --preset package $(CMAKE_OPTIONS)
	cmake --build --preset package --parallel $(JOBS) --target package

wheel: packages
	tools/dev/python.sh wheel

reference: packages
	@tools/install_packages.sh python reference
	tools/dev/reference/cpp.sh
	CMAKE_ARGS='$(CMAKE_OPTIONS)' CUDAARCHS=$(GPU_ARCHITECTURES) tools/dev/python.sh wheel reference

gpu-bundle: configure
	CUDAARCHS=$(GPU_ARCHITECTURES) tools/dev/python.sh wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) tools/dev/gpu_kit/pack.py --wheel build build-bundle/fp8opt-gpu

gpu-bundle-all: wheel
	$(CONFIGURE) --preset release -B build-bundle/all \
	  '-DCMAKE_CUDA_ARCHITECTURES=80-real;89-real;90-real;100-real;120' $(CMAKE_OPTIONS)
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) tools/dev/gpu_kit/pack.py --wheel build-bundle/all build-bundle/fp8opt-gpu

clean:
	rm -rf build build-*/
