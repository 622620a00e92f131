add_torch_library(_poc_C
  bindings.cpp draw.cpp normal.cpp perturb.cpp reflect.cpp signs.cpp)
set_target_properties(_poc_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
# A fused multiply-add would skip one of the protocol's roundings.
target_compile_options(_poc_C PRIVATE -O3 -ffp-contract=off -Wall -Werror=return-type)
