// The kernels as torch.ops.poc.*. vllm/*/kernels checks shapes and bounds first.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "kernels.h"

namespace poc {
namespace {

template <typename Body>
void for_dtype(const at::Tensor& tensor, Body body) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return body(Float32{});
    case at::kHalf:
      return body(Float16{});
    case at::kBFloat16:
      return body(BFloat16{});
    default:
      TORCH_CHECK(false, "PoC kernels do not support ", tensor.scalar_type());
  }
}

template <typename Dtype>
typename Dtype::Stored* data(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "PoC kernels need contiguous tensors");
  return static_cast<typename Dtype::Stored*>(tensor.data_ptr());
}

void fill_normal_op(const at::Tensor& out, const at::Tensor& spans) {
  TORCH_CHECK(spans.is_contiguous() && spans.size(1) * sizeof(int64_t) == sizeof(Span));
  const auto* rows = reinterpret_cast<const Span*>(spans.const_data_ptr<int64_t>());
  for_dtype(out, [&]<typename Dtype>(Dtype) {
    fill_normal<Dtype>(data<Dtype>(out), rows, spans.size(0));
  });
}

void reflect_op(const at::Tensor& out, const at::Tensor& x, const at::Tensor& v) {
  for_dtype(x, [&]<typename Dtype>(Dtype) {
    reflect<Dtype>(data<Dtype>(out), data<Dtype>(x), data<Dtype>(v), x.numel() / v.numel(),
                   v.numel());
  });
}

at::Tensor draw_op(const at::Tensor& logits, const at::Tensor& seeds, const at::Tensor& steps,
                   const at::Tensor& is_greedy) {
  TORCH_CHECK(logits.dim() == 2 && logits.stride(1) == 1);
  for (const at::Tensor& each : {seeds, steps, is_greedy}) {
    TORCH_CHECK(each.is_contiguous() && each.numel() == logits.size(0));
  }
  at::Tensor out = seeds.new_empty({logits.size(0)});
  for_dtype(logits, [&]<typename Dtype>(Dtype) {
    draw<Dtype>({out.data_ptr<int64_t>(), size_t(out.numel())},
                static_cast<const typename Dtype::Stored*>(logits.const_data_ptr()),
                logits.stride(0), logits.size(1), seeds.const_data_ptr<int64_t>(),
                steps.const_data_ptr<int64_t>(), is_greedy.const_data_ptr<bool>());
  });
  return out;
}

int64_t perturb_op(const at::Tensor& out, const at::Tensor& base, const at::Tensor& blocks,
                   const at::Tensor& scales, const at::Tensor& seeds, const at::Tensor& sigmas) {
  TORCH_CHECK(blocks.is_contiguous() && blocks.size(1) * sizeof(int64_t) == sizeof(Block));
  const auto* rows = reinterpret_cast<const Block*>(blocks.const_data_ptr<int64_t>());
  int64_t changed = 0;
  const auto run = [&]<typename Dtype>(Dtype) {
    changed = perturb<Dtype>(data<Dtype>(out), data<Dtype>(base), {rows, size_t(blocks.size(0))},
                             scales.const_data_ptr<float>(),
                             {seeds.const_data_ptr<int64_t>(), size_t(seeds.numel())},
                             sigmas.const_data_ptr<float>());
  };
  out.scalar_type() == at::kFloat8_e4m3fn ? run(Float8{}) : for_dtype(out, run);
  return changed;
}

void fill_signs_op(const at::Tensor& out, const at::Tensor& keys, int64_t name, int64_t side,
                   int64_t index) {
  const auto* rows = reinterpret_cast<const SignKey*>(keys.const_data_ptr<int64_t>());
  fill_signs(data<Float32>(out), {rows, size_t(keys.size(0))}, name, side, index, out.size(1));
}

void add_members_op(const at::Tensor& y, const at::Tensor& x, const at::Tensor& segments,
                    const at::Tensor& tokens, int64_t rank,
                    const std::optional<at::Tensor>& experts,
                    const std::optional<at::Tensor>& gates) {
  TORCH_CHECK(segments.is_contiguous() && segments.size(2) * sizeof(int64_t) == sizeof(Segment));
  TORCH_CHECK(tokens.is_contiguous() && tokens.size(1) * sizeof(int64_t) == sizeof(Token));
  const MemberRows rows{
      .count = y.size(0),
      .per_token = y.size(0) / tokens.size(0),
      .per_input = y.size(0) / x.size(0),
      .y_stride = y.stride(0),
      .x_stride = x.stride(0),
      .rank = rank,
      .num_experts = segments.size(0),
      .num_segments = segments.size(1),
      .segments = reinterpret_cast<const Segment*>(segments.const_data_ptr<int64_t>()),
      .tokens = reinterpret_cast<const Token*>(tokens.const_data_ptr<int64_t>()),
      .experts = experts ? experts->const_data_ptr<int32_t>() : nullptr,
      .gates = gates ? gates->const_data_ptr<float>() : nullptr,
  };
  for_dtype(y, [&]<typename Dtype>(Dtype) {
    using Stored = typename Dtype::Stored;
    add_members<Dtype>(static_cast<Stored*>(y.data_ptr()), static_cast<Stored*>(x.data_ptr()), rows);
  });
}

}  // namespace

TORCH_LIBRARY(poc, library) {
  library.def("fill_normal(Tensor(a!) out, Tensor spans) -> ()");
  library.impl("fill_normal", c10::kCPU, fill_normal_op);
  library.def("draw(Tensor logits, Tensor seeds, Tensor steps, Tensor is_greedy) -> Tensor");
  library.impl("draw", c10::kCPU, draw_op);
  library.def("reflect(Tensor(a!) out, Tensor x, Tensor v) -> ()");
  library.impl("reflect", c10::kCPU, reflect_op);
  library.def(
      "perturb(Tensor(a!) out, Tensor base, Tensor blocks, Tensor scales, Tensor seeds, "
      "Tensor sigmas) -> int");
  library.impl("perturb", c10::kCPU, perturb_op);
  library.def("fill_signs(Tensor(a!) out, Tensor keys, int name, int side, int index) -> ()");
  library.impl("fill_signs", c10::kCPU, fill_signs_op);
  library.def(
      "add_members(Tensor(a!) y, Tensor x, Tensor segments, Tensor tokens, int rank, "
      "Tensor? experts, Tensor? gates) -> ()");
  library.impl("add_members", c10::kCPU, add_members_op);
}

}  // namespace poc
