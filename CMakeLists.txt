# Driven by tools/native.py, which caches each library by the hash of its sources.
cmake_minimum_required(VERSION 3.26)
project(vllm_poc LANGUAGES CXX)

set(UPSTREAM_DIR "" CACHE PATH "Upstream's source, with the series applied")
set(TORCH_VERSION "" CACHE STRING "The torch release that the wheel requires")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
# `import torch` has loaded its libraries before ours, wherever it is installed.
set(CMAKE_SKIP_RPATH ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

# Torch's own CMake package wants a CUDA toolkit whenever torch is a CUDA build.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; d = m.distribution('torch'); print(d.locate_file('torch'), d.version.split('+')[0], sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT torch_facts torch_dir torch_found)
if(NOT torch_found STREQUAL TORCH_VERSION)
  message(FATAL_ERROR "The build needs torch ${TORCH_VERSION}, not ${torch_found}")
endif()

function(add_torch_library name)
  Python_add_library(${name} MODULE USE_SABI 3 ${ARGN})
  set_target_properties(${name} PROPERTIES SUFFIX ".abi3.so")
  target_include_directories(${name} SYSTEM PRIVATE
    ${torch_dir}/include ${torch_dir}/include/torch/csrc/api/include)
  target_compile_options(${name} PRIVATE -fopenmp -mavx2 -mf16c)
  target_link_options(${name} PRIVATE -fopenmp -s)
  target_link_directories(${name} PRIVATE ${torch_dir}/lib)
  target_link_libraries(${name} PRIVATE c10 torch_cpu)
endfunction()

include(csrc/upstream_cpu.cmake)
add_subdirectory(csrc/cpu)
