#include "fp8opt/scaling_tensor.h"

#include <algorithm>

#include "base/text.h"
#include "tensor/quantizer.h"

namespace fp8opt {
namespace {

using detail::Buffer;
using detail::fail;
using detail::TensorRef;

constexpr std::string_view kName = "ScalingTensor";

void check_amax_target(float target, DType dtype) {
  const float limit = std::max(detail::default_amax_target(dtype), detail::format_of(dtype).max);
  if (target == 0 || (target >= 1 && target <= limit)) return;
  fail("{}: amax_target is {}; for {} it must be 0, or from 1 to {}", kName, target, detail::name_of(dtype),
       limit);
}

std::shared_ptr<Communicator> amax_ranks(const Context& context, const ScalingOptions& options) {
  const std::shared_ptr<Communicator>& ranks = context.world ? context.world : context.data_parallel;
  if (!options.reduce_amax || !ranks) return nullptr;
  if (ranks->backend() != context.backend) {
    fail(
        "{}: reduce_amax needs a communicator for Context::backend, but the context's is for another backend",
        kName);
  }
  return ranks;
}

// The shape and the format, without memory.
TensorRef checked_layout(const std::vector<std::int64_t>& shape, DType dtype, Scaling scaling) {
  TensorRef layout = detail::make_ref({nullptr, dtype}, shape, kName);
  detail::check_format(dtype, scaling, shape, kName);
  layout.scaling = scaling;
  return layout;
}

}  // namespace

struct ScalingTensor::Storage {
  Storage(std::vector<std::int64_t> dimensions, const TensorRef& layout, const Context& context,
          const ScalingOptions& options)
      : shape(std::move(dimensions)),
        device(detail::make_device(context)),
        communicator(amax_ranks(context, options)),
        ranks{communicator.get(), context.stream},
        incoming(device, layout.scaling == Scaling::delayed ? std::optional(options.delayed) : std::nullopt,
                 options.amax_target),
        outgoing(device),
        codes(device, detail::code_bytes(layout.dtype, layout.size()), "a ScalingTensor"),
        block_scales(device, detail::block_scale_bytes(layout.scaling, layout.rows, layout.cols),
                     "a ScalingTensor's block scales"),
        amax_bits(device, 1, "a ScalingTensor's amax"),
        tensor(layout) {
    if (detail::takes_tensor_scale(layout.dtype, layout.scaling)) {
      scale_inv = Buffer<float>(device, std::vector{1.0F}, "a ScalingTensor's scale");
    }
    tensor.data = codes.data();
    tensor.block_scales = block_scales.data();
    tensor.scale_inv = scale_inv.data();
  }

  // The other side of a cast.
  TensorRef borrow(const TensorView& view, const std::vector<std::int64_t>& view_shape,
                   std::string_view what) const {
    const TensorRef other = detail::make_ref(view, view_shape, what);
    if (other.size() == 0) return other;
    if (other.empty()) fail("{} is null", what);
    device->check_pointers(other, what);
    if (detail::codes_overlap(other, tensor))
      fail("{} overlaps the tensor's own memory; cast through a separate buffer", what);
    return other;
  }

  std::string description() const {
    std::string text = fmt::format("{} {} with {} scaling", detail::shape_text(shape),
                                   detail::name_of(tensor.dtype), detail::name_of(tensor.scaling));
    if (incoming.history_length() != 0)
      text += fmt::format(" and a history of {}", incoming.history_length());
    return text;
  }

  std::vector<std::int64_t> shape;
  std::shared_ptr<detail::Device> device;
  std::shared_ptr<Communicator> communicator;
  detail::AmaxRanks ranks;
  detail::Quantizer incoming;
  detail::Quantizer outgoing;
  Buffer<std::uint8_t> codes;
  Buffer<std::uint8_t> block_scales;
  Buffer<float> scale_inv;
  Buffer<std::uint32_t> amax_bits;
  TensorRef tensor;
};

ScalingTensor::ScalingTensor(const std::vector<std::int64_t>& shape, DType dtype, Scaling scaling,
                             const Context& context, const ScalingOptions& options) {
  const TensorRef layout = checked_layout(shape, dtype, scaling);
  check_amax_target(options.amax_target, dtype);
  storage_ = std::make_unique<Storage>(shape, layout, context, options);
}

ScalingTensor::ScalingTensor(ScalingTensor&& other) noexcept = default;
ScalingTensor& ScalingTensor::operator=(ScalingTensor&& other) noexcept = default;
ScalingTensor::~ScalingTensor() = default;

ScalingTensor::Storage& ScalingTensor::storage() const {
  if (!storage_) fail("this ScalingTensor has been moved from");
  return *storage_;
}

void ScalingTensor::cast_from(const TensorView& source, const CastOptions& options) {
  Storage& own = storage();
  const std::vector<std::int64_t> source_shape =
      options.transpose ? detail::transposed_shape(own.shape, own.tensor.scaling, kName) : own.shape;
  const TensorRef values = own.borrow(source, source_shape, "ScalingTensor::cast_from: the source");
  detail::QuantizeOptions settings{.arrangement = {options.transpose, options.hadamard}, .ranks = own.ranks};
  if (options.stochastic_seed) settings.noise = detail::noise_key(*options.stochastic_seed, 0, 0);
  own.incoming.quantize(values, own.tensor, settings);
  if (!options.hold_scale) own.incoming.advance(own.tensor.dtype, own.ranks);
}

void ScalingTensor::cast_to(const TensorView& destination) const {
  Storage& own = storage();
  own.outgoing.quantize(own.tensor,
                        own.borrow(destination, own.shape, "ScalingTensor::cast_to: the destination"));
}

void ScalingTensor::copy_from(const ScalingTensor& other) {
  Storage& own = storage();
  const Storage& source = other.storage();
  if (&own == &source) return;
  if (own.description() != source.description()) {
    fail("ScalingTensor::copy_from: the source is {}, but this tensor is {}", source.description(),
         own.description());
  }
  if (own.device->is_host() != source.device->is_host()) {
    fail("ScalingTensor::copy_from: the source belongs to another backend");
  }
  own.device->check_pointer(source.amax_bits.data(), "ScalingTensor::copy_from: the source");
  own.device->copy(own.codes.data(), source.codes.data(), own.codes.size());
  own.device->copy(own.block_scales.data(), source.block_scales.data(), own.block_scales.size());
  own.device->copy(own.scale_inv.data(), source.scale_inv.data(), own.scale_inv.size() * sizeof(float));
  own.incoming.copy_from(source.incoming);
}

TensorView ScalingTensor::view() const {
  const TensorRef& tensor = storage().tensor;
  return {tensor.data, tensor.dtype, tensor.scale_inv, tensor.scaling, tensor.block_scales};
}

const std::vector<std::int64_t>& ScalingTensor::shape() const { return storage().shape; }
std::size_t ScalingTensor::code_bytes() const { return storage().codes.size(); }
std::size_t ScalingTensor::block_scale_bytes() const { return storage().block_scales.size(); }

std::vector<float> ScalingTensor::read() const {
  const Storage& own = storage();
  return detail::download_floats(own.device, own.tensor, own.tensor.all());
}

float ScalingTensor::amax() const {
  Storage& own = storage();
  own.amax_bits.write(0, 0);
  own.device->amax(own.tensor, own.tensor.all(), own.amax_bits.data());
  return detail::scalar::to_float(own.amax_bits.read(0));
}

float ScalingTensor::scale_inv() const {
  const Buffer<float>& stored = storage().scale_inv;
  return stored.size() == 0 ? 1 : stored.read(0);
}

std::string ScalingTensor::save_history() const { return storage().incoming.save(); }
void ScalingTensor::load_history(const std::string& bytes) { storage().incoming.load(bytes); }

}  // namespace fp8opt
