#include <algorithm>
#include <cstdio>
#include <span>

#include "base/log.h"
#include "base/text.h"
#include "fp8opt/c.h"
#include "fp8opt/error.h"
#include "fp8opt/fp8_optimizer.h"

// The strings are those that the interface lends out.
struct fp8opt_optimizer {
  fp8opt::FP8Optimizer optimizer;
  std::string overflow_parameter{};
  std::string summary{};
  std::string user_data{};
};

namespace {

using fp8opt::detail::fail;

static_assert(FP8OPT_HIF8 == static_cast<int>(fp8opt::DType::hif8));
static_assert(FP8OPT_SCALING_FLAT_128 == static_cast<int>(fp8opt::Scaling::flat_128));
static_assert(FP8OPT_SKIPPED_SPIKE == static_cast<int>(fp8opt::SkipReason::spike));

// Of fixed size, so that reporting a lack of memory needs none.
thread_local char last_error[4096];

fp8opt_status failure(fp8opt_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Call>
fp8opt_status guarded(const Call& call) noexcept {
  try {
    call();
    return FP8OPT_OK;
  } catch (const fp8opt::ArgumentError& error) {
    return failure(FP8OPT_ARGUMENT_ERROR, error.what());
  } catch (const fp8opt::ConfigError& error) {
    return failure(FP8OPT_CONFIG_ERROR, error.what());
  } catch (const fp8opt::LossScaleError& error) {
    return failure(FP8OPT_LOSS_SCALE_ERROR, error.what());
  } catch (const fp8opt::CheckpointError& error) {
    return failure(FP8OPT_CHECKPOINT_ERROR, error.what());
  } catch (const fp8opt::IoError& error) {
    return failure(FP8OPT_IO_ERROR, error.what());
  } catch (const fp8opt::DeviceError& error) {
    return failure(FP8OPT_DEVICE_ERROR, error.what());
  } catch (const fp8opt::CommunicationError& error) {
    return failure(FP8OPT_COMMUNICATION_ERROR, error.what());
  } catch (const std::exception& error) {
    return failure(FP8OPT_OTHER_ERROR, error.what());
  } catch (...) {
    return failure(FP8OPT_OTHER_ERROR, "an unknown exception");
  }
}

template <class Pointee>
Pointee* given(Pointee* pointer, std::string_view what) {
  if (pointer == nullptr) fail("{} is null", what);
  return pointer;
}

template <class Element>
std::span<Element> given(Element* first, std::size_t count, std::string_view what) {
  return {count == 0 ? first : given(first, what), count};
}

template <class Structure>
void require_unreserved(const Structure& structure) {
  if (std::ranges::count(structure.reserved, 0) != std::ssize(structure.reserved)) {
    fail("a reserved field is not zero; zero each structure before filling it");
  }
}

template <class Options>
Options or_defaults(const Options* options) {
  if (options == nullptr) return {};
  require_unreserved(*options);
  return *options;
}

std::string or_empty(const char* text) { return text == nullptr ? "" : text; }

fp8opt::FP8Optimizer& optimizer_of(fp8opt_optimizer* handle) { return given(handle, "optimizer")->optimizer; }

fp8opt::TensorView view_of(const fp8opt_view& view, const std::string& name, std::string_view part) {
  const auto require = [&](std::int32_t value, int last, std::string_view field) {
    if (value < 0 || value > last) {
      fail("parameter {}: {}.{} is {}, which is none of the values in fp8opt/c.h",
           fp8opt::detail::quote(name), part, field, value);
    }
  };
  require_unreserved(view);
  require(view.dtype, FP8OPT_HIF8, "dtype");
  require(view.scaling, FP8OPT_SCALING_FLAT_128, "scaling");
  return {view.data, static_cast<fp8opt::DType>(view.dtype), view.scale_inv,
          static_cast<fp8opt::Scaling>(view.scaling), view.block_scales};
}

fp8opt::Parameter parameter_of(const fp8opt_parameter& described) {
  require_unreserved(described);
  fp8opt::Parameter parameter;
  parameter.name = given(described.name, "the name of a parameter");
  const std::span shape = given(described.shape, described.dimensions,
                                "the shape of parameter " + fp8opt::detail::quote(parameter.name));
  parameter.shape.assign(shape.begin(), shape.end());
  parameter.weight = view_of(described.weight, parameter.name, "weight");
  parameter.grad = view_of(described.grad, parameter.name, "grad");
  parameter.initial = view_of(described.initial, parameter.name, "initial");
  parameter.transposed = view_of(described.transposed, parameter.name, "transposed");
  parameter.group = or_empty(described.group);
  parameter.frozen = described.frozen != 0;
  parameter.save_frozen = described.unsaved == 0;
  return parameter;
}

std::vector<fp8opt::Parameter> parameters_of(const fp8opt_parameter* described, std::size_t count) {
  std::vector<fp8opt::Parameter> parameters;
  for (const fp8opt_parameter& each : given(described, count, "parameters")) {
    parameters.push_back(parameter_of(each));
  }
  return parameters;
}

fp8opt::Config config_of(const fp8opt_options& options) {
  fp8opt::ConfigOptions additions;
  for (const char* const* each = options.settings; each != nullptr && *each != nullptr; ++each) {
    const std::string setting = *each;
    const std::size_t equals = setting.find('=');
    if (equals == std::string::npos) fail("the setting {} is not KEY=VALUE", fp8opt::detail::quote(setting));
    additions.overrides[setting.substr(0, equals)] = setting.substr(equals + 1);
  }
  if (options.config_path != nullptr) {
    if (options.config_json != nullptr) fail("config_json and config_path are both set; give one");
    return fp8opt::Config::from_file(options.config_path, additions);
  }
  if (options.config_json != nullptr) return fp8opt::Config::from_json(options.config_json, additions);
  if (!additions.overrides.empty()) fail("settings need a config_json or a config_path; \"{{}}\" will do");
  return {};
}

fp8opt_report lend_report(fp8opt_optimizer& handle, const fp8opt::StepReport& report) {
  handle.overflow_parameter = report.overflow_parameter;
  return {.step = report.step,
          .grad_norm = report.grad_norm,
          .clip_factor = report.clip_factor,
          .lr = report.lr,
          .loss_scale = report.loss_scale,
          .skip_reason = static_cast<std::int32_t>(report.skip_reason),
          .overflow_parameter = handle.overflow_parameter.c_str()};
}

}  // namespace

int32_t fp8opt_version() { return FP8OPT_VERSION; }

const char* fp8opt_last_error() { return last_error; }

fp8opt_status fp8opt_log_to(fp8opt_log_function function, void* user) {
  return guarded([&] {
    fp8opt::detail::redirect_log([=](bool is_warning, const std::string& line) {
      if (function != nullptr) function(is_warning ? 1 : 0, line.c_str(), user);
    });
  });
}

fp8opt_status fp8opt_create(const fp8opt_parameter* parameters, size_t count, const fp8opt_options* options,
                            fp8opt_optimizer** optimizer) {
  return guarded([&] {
    given(optimizer, "the place for the optimizer");
    const std::vector<fp8opt::Parameter> converted = parameters_of(parameters, count);
    const fp8opt_options settings = or_defaults(options);
    const fp8opt::Context context{
        .backend = settings.use_cuda != 0 ? fp8opt::Backend::cuda : fp8opt::Backend::cpu,
        .threads = settings.threads,
        .device = settings.device,
        .stream = settings.stream};
    *optimizer = new fp8opt_optimizer{{converted, config_of(settings), context}};
  });
}

void fp8opt_destroy(fp8opt_optimizer* optimizer) { delete optimizer; }

fp8opt_status fp8opt_step(fp8opt_optimizer* optimizer) {
  return guarded([&] { optimizer_of(optimizer).step(); });
}

fp8opt_status fp8opt_last_step(fp8opt_optimizer* optimizer, fp8opt_report* report) {
  return guarded([&] {
    const fp8opt::StepReport last = optimizer_of(optimizer).last_step();
    *given(report, "report") = lend_report(*optimizer, last);
  });
}

fp8opt_status fp8opt_measure(fp8opt_optimizer* optimizer, fp8opt_report* report) {
  return guarded([&] {
    optimizer_of(optimizer).measure();
    if (report != nullptr) *report = lend_report(*optimizer, optimizer->optimizer.measured());
  });
}

fp8opt_status fp8opt_apply(fp8opt_optimizer* optimizer) {
  return guarded([&] { optimizer_of(optimizer).apply(); });
}

fp8opt_status fp8opt_skip(fp8opt_optimizer* optimizer) {
  return guarded([&] { optimizer_of(optimizer).skip(); });
}

fp8opt_status fp8opt_set_grad(fp8opt_optimizer* optimizer, const char* name, const fp8opt_view* grad) {
  return guarded([&] {
    const std::string parameter = given(name, "name");
    optimizer_of(optimizer).set_grad(parameter, view_of(or_defaults(grad), parameter, "grad"));
  });
}

fp8opt_status fp8opt_zero_grad(fp8opt_optimizer* optimizer) {
  return guarded([&] { optimizer_of(optimizer).zero_grad(); });
}

fp8opt_status fp8opt_take_grad(fp8opt_optimizer* optimizer, const char* name, const fp8opt_view* grad) {
  return guarded([&] {
    const std::string parameter = given(name, "name");
    optimizer_of(optimizer).take_grad(parameter, view_of(or_defaults(grad), parameter, "grad"));
  });
}

fp8opt_status fp8opt_report_loss(fp8opt_optimizer* optimizer, float loss) {
  return guarded([&] { optimizer_of(optimizer).report_loss(loss); });
}

fp8opt_status fp8opt_loss_scale(fp8opt_optimizer* optimizer, float* scale) {
  return guarded([&] { *given(scale, "scale") = optimizer_of(optimizer).loss_scale(); });
}

fp8opt_status fp8opt_loss_scale_pointer(fp8opt_optimizer* optimizer, const float** scale) {
  return guarded([&] { *given(scale, "scale") = optimizer_of(optimizer).loss_scale_pointer(); });
}

fp8opt_status fp8opt_set_loss_scale(fp8opt_optimizer* optimizer, float scale) {
  return guarded([&] { optimizer_of(optimizer).set_loss_scale(scale); });
}

fp8opt_status fp8opt_lr(fp8opt_optimizer* optimizer, const char* group, double* lr) {
  return guarded([&] { *given(lr, "lr") = optimizer_of(optimizer).lr(or_empty(group)); });
}

fp8opt_status fp8opt_set_lr(fp8opt_optimizer* optimizer, const char* group, double lr) {
  return guarded([&] {
    if (or_empty(group).empty()) {
      optimizer_of(optimizer).set_lr(lr);
    } else {
      optimizer_of(optimizer).set_lr(group, lr);
    }
  });
}

fp8opt_status fp8opt_refresh_masters(fp8opt_optimizer* optimizer) {
  return guarded([&] { optimizer_of(optimizer).refresh_masters(); });
}

fp8opt_status fp8opt_take_weights(fp8opt_optimizer* optimizer, const fp8opt_parameter* written,
                                  size_t count) {
  return guarded([&] { optimizer_of(optimizer).take_weights(parameters_of(written, count)); });
}

fp8opt_status fp8opt_read(fp8opt_optimizer* optimizer, const char* name, const char* slot, float* values,
                          size_t count) {
  return guarded([&] {
    const fp8opt::FP8Optimizer& source = optimizer_of(optimizer);
    given(name, "name");
    const std::vector<float> read = slot == nullptr ? source.read_master(name) : source.read_slot(name, slot);
    if (read.size() != count) {
      fail("parameter {} has {} elements, not {}", fp8opt::detail::quote(name), read.size(), count);
    }
    std::ranges::copy(read, given(values, count, "values").begin());
  });
}

fp8opt_status fp8opt_state_bytes(fp8opt_optimizer* optimizer, int64_t* bytes) {
  return guarded([&] { *given(bytes, "bytes") = optimizer_of(optimizer).state_bytes(); });
}

fp8opt_status fp8opt_gradient_bytes(fp8opt_optimizer* optimizer, int64_t* bytes) {
  return guarded([&] { *given(bytes, "bytes") = optimizer_of(optimizer).gradient_bytes(); });
}

fp8opt_status fp8opt_summary(fp8opt_optimizer* optimizer, const char** text) {
  return guarded([&] {
    optimizer->summary = optimizer_of(optimizer).summary();
    *given(text, "text") = optimizer->summary.c_str();
  });
}

fp8opt_status fp8opt_save(fp8opt_optimizer* optimizer, const char* path, const fp8opt_save_options* options) {
  return guarded([&] {
    const fp8opt_save_options settings = or_defaults(options);
    const std::span bytes =
        given(static_cast<const char*>(settings.user_data), settings.user_bytes, "user_data");
    optimizer_of(optimizer).save(given(path, "path"), {.optimizer_state = settings.weights_only == 0,
                                                       .user_data = {bytes.begin(), bytes.end()},
                                                       .keep_last = settings.keep_last,
                                                       .background = settings.background != 0});
  });
}

fp8opt_status fp8opt_wait_for_save(fp8opt_optimizer* optimizer) {
  return guarded([&] { optimizer_of(optimizer).wait_for_save(); });
}

fp8opt_status fp8opt_load(fp8opt_optimizer* optimizer, const char* path, const fp8opt_load_options* options,
                          fp8opt_load_report* report) {
  return guarded([&] {
    const fp8opt_load_options settings = or_defaults(options);
    fp8opt::LoadReport loaded =
        optimizer_of(optimizer).load(given(path, "path"), {.optimizer_state = settings.weights_only == 0,
                                                           .keep_settings = settings.keep_settings != 0,
                                                           .partial = settings.partial != 0,
                                                           .stage = settings.stage});
    optimizer->user_data = std::move(loaded.user_data);
    if (report == nullptr) return;
    *report = {loaded.step, optimizer->user_data.data(), optimizer->user_data.size(),
               loaded.missing.size() + loaded.reshaped.size() + loaded.extra.size(),
               loaded.optimizer_state ? 0 : 1};
  });
}

fp8opt_status fp8opt_has_checkpoint(const char* path, int32_t* found) {
  return guarded([&] { *given(found, "found") = fp8opt::has_checkpoint(given(path, "path")) ? 1 : 0; });
}
