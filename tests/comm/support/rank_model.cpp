#include "tests/comm/support/rank_model.h"

#include "fp8opt/detail/tensor/placement.h"

namespace fp8opt::test {

using detail::Buffer;
using detail::TensorRef;

std::vector<float> Spec::piece_of(const std::vector<float>& whole) const {
  const detail::Placement placement = detail::make_placement(shape, place, name);
  std::vector<float> piece(size());
  for (std::int64_t index = 0; index < std::ssize(piece); ++index)
    piece[index] = whole.at(placement.whole_index(index));
  return piece;
}

RankModel::RankModel(Context where) : context(std::move(where)), device_(detail::make_device(context)) {}

int RankModel::add(const Spec& spec, const std::vector<float>& initial) {
  Parameter parameter{.name = spec.name,
                      .shape = spec.shape,
                      .weight = allocate(spec.shape, spec.weight, spec.scaling),
                      .grad = allocate(spec.shape, spec.grad, Scaling::tensor_pow2),
                      .initial = allocate(spec.shape, DType::f32, Scaling::tensor_pow2),
                      .frozen = spec.frozen,
                      .expert = spec.expert,
                      .place = spec.place};
  if (spec.transposed) parameter.transposed = allocate(spec.transposed_shape(), spec.weight, spec.scaling);
  write(parameter.initial, spec.shape, initial);
  parameters.push_back(parameter);
  return static_cast<int>(parameters.size()) - 1;
}

int RankModel::add(Spec spec, const std::vector<float>& initial, const std::vector<float>& gradient) {
  spec.shape = {std::ssize(gradient)};
  const int index = add(spec, initial.empty() ? std::vector<float>(gradient.size()) : initial);
  write_gradient(index, gradient);
  return index;
}

void RankModel::write_gradient(int index, const std::vector<float>& values) {
  write(parameters[index].grad, parameters[index].shape, values);
}

std::vector<float> RankModel::read(const TensorView& view, const std::vector<std::int64_t>& shape) const {
  const TensorRef source = detail::make_ref(view, shape, "a test's tensor");
  const Buffer<float> values(device_, source.size(), "test data");
  device_->cast(source, detail::float_ref(values.data(), source, source.all()), source.all(), {});
  return values.read();
}

void RankModel::write(const TensorView& view, const std::vector<std::int64_t>& shape,
                      const std::vector<float>& values) {
  const TensorRef destination = detail::make_ref(view, shape, "a test's tensor");
  const Buffer<float> source(device_, values, "test data");
  device_->cast(detail::float_ref(source.data(), destination, destination.all()), destination,
                destination.all(), {});
  device_->wait();
}

TensorView RankModel::allocate(const std::vector<std::int64_t>& shape, DType dtype, Scaling scaling) {
  const auto take = [&](std::int64_t bytes) {
    return memory_.emplace_back(device_, bytes, "test data").data();
  };
  const TensorRef matrix = detail::make_ref({}, shape, "a test's tensor");
  TensorView view(take(detail::code_bytes(dtype, matrix.size())), dtype, nullptr, scaling,
                  take(detail::block_scale_bytes(scaling, matrix.rows, matrix.cols)));
  if (detail::format_of(dtype).bits < 16 && (!detail::has_blocks(scaling) || dtype == DType::e2m1)) {
    const float one = 1;
    view.scale_inv = reinterpret_cast<float*>(take(sizeof one));
    device_->upload(view.scale_inv, &one, sizeof one);
  }
  return view;
}

}  // namespace fp8opt::test
