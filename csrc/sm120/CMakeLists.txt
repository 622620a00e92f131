# A project of its own, since it needs nvcc and no torch. Driven by tools/sm120.py.
cmake_minimum_required(VERSION 3.26)
project(sm120 LANGUAGES CUDA)

set(CUTLASS_WHEEL "" CACHE STRING "Path or URL of the nvidia-cutlass wheel that upstream.toml pins")

# FETCHCONTENT_SOURCE_DIR_CUTLASS names a local copy to use in the wheel's place.
include(FetchContent)
file(STRINGS ../../upstream.toml pin REGEX "^cutlass = \"[0-9a-f]+\"$")
string(REGEX REPLACE ".*\"(.*)\"" "\\1" sha256 "${pin}")
FetchContent_Declare(cutlass
  URL "${CUTLASS_WHEEL}"
  URL_HASH SHA256=${sha256}
  SOURCE_SUBDIR headers-only)  # No such folder, so CUTLASS's own project is not added.
FetchContent_MakeAvailable(cutlass)
find_path(cutlass_include cute/tensor.hpp
  PATHS ${cutlass_SOURCE_DIR} PATH_SUFFIXES include cutlass_library/source/include
  NO_DEFAULT_PATH REQUIRED)

add_library(_sm120 MODULE library.cu)
# The architecture is in a file of options, as the other flags are: the benchmark builds
# with nvcc alone.
set_target_properties(_sm120 PROPERTIES PREFIX "" CUDA_ARCHITECTURES OFF)
target_include_directories(_sm120 PRIVATE ${cutlass_include})
target_compile_options(_sm120 PRIVATE
  --options-file=${CMAKE_CURRENT_SOURCE_DIR}/common.options
  --options-file=${CMAKE_CURRENT_SOURCE_DIR}/sm_120f.options)
# The static CUDA runtime must stay apart from torch's.
target_link_options(_sm120 PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
