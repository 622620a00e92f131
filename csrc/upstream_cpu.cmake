# Upstream's CPU kernels: its AVX2 list without oneDNN, plus the two files that its
# standalone model runner needs.
set(upstream_cpu ${UPSTREAM_DIR}/csrc/cpu)
execute_process(
  COMMAND ${Python_EXECUTABLE} ${upstream_cpu}/generate_cpu_attn_dispatch.py
  COMMAND_ERROR_IS_FATAL ANY)

set(sources
  activation.cpp block_table.cpp cpu_attn.cpp cpu_fused_moe.cpp cpu_isa.cpp
  dynamic_4bit_int_moe_cpu.cpp fp8_quant.cpp input_batch.cpp layernorm.cpp
  mamba_cpu.cpp mla_decode.cpp pos_encoding.cpp sampling_kernels.cpp
  sgl-kernels/fla.cpp spec_decode_utils.cpp torch_bindings.cpp utils.cpp)
list(TRANSFORM sources PREPEND ${upstream_cpu}/)

add_torch_library(_C_AVX2 ${sources})
target_include_directories(_C_AVX2 PRIVATE ${UPSTREAM_DIR}/csrc)
target_compile_options(_C_AVX2 PRIVATE -O2 -w)
target_compile_definitions(_C_AVX2 PRIVATE
  VLLM_CPU_EXTENSION VLLM_STANDALONE_CPU_MRV2 VLLM_NUMA_DISABLED VLLM_NO_ONEDNN
  TORCH_EXTENSION_NAME=_C)
# Parsing torch's headers is most of the compile time.
target_precompile_headers(_C_AVX2 PRIVATE <torch/all.h> <torch/library.h>)
