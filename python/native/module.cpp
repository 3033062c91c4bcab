// fp8opt._native. Its types are written out in python/fp8opt/_native.pyi.
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/cut.h"
#include "fp8opt/version.h"
#include "optimizer/matrices.h"
#include "python/native/communicator.h"
#include "python/native/core.h"
#include "runtime/config/names.h"
#include "runtime/resume/host_arrays.h"
#include "tools/cli/command.h"

namespace fp8opt::python {
namespace {

using Path = std::filesystem::path;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
using HostArray = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> span_of(const HostArray<T>& array) {
  return {array.data(), array.size()};
}

void bind_errors(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const auto also = [&](PyObject* built_in) { return nb::make_tuple(error, nb::handle(built_in)); };
  const nb::object all[] = {nb::exception<ArgumentError>(module, "ArgumentError", also(PyExc_ValueError)),
                            nb::exception<ConfigError>(module, "ConfigError", also(PyExc_ValueError)),
                            nb::exception<LossScaleError>(module, "LossScaleError", error),
                            nb::exception<CheckpointError>(module, "CheckpointError", error),
                            nb::exception<IoError>(module, "IoError", also(PyExc_OSError)),
                            nb::exception<DeviceError>(module, "DeviceError", error),
                            nb::exception<CommunicationError>(module, "CommunicationError", error)};
}

// Lines wait until Python asks for them, because a background save may log while Python shuts down.
void bind_log(nb::module_& module) {
  struct Lines {
    std::mutex mutex;
    std::vector<std::pair<bool, std::string>> waiting;
  };
  const auto lines = std::make_shared<Lines>();
  detail::redirect_log([lines](bool is_warning, const std::string& line) {
    const std::lock_guard lock(lines->mutex);
    lines->waiting.emplace_back(is_warning, line);
  });
  module.def("take_log", [lines] {
    const std::lock_guard lock(lines->mutex);
    return std::exchange(lines->waiting, {});
  });
}

int run_command(const std::vector<nb::bytes>& arguments) {
  std::vector<std::string> words;
  words.reserve(arguments.size());
  for (const nb::bytes& argument : arguments) words.emplace_back(argument.c_str(), argument.size());
  return cli::run_in_terminal(words);
}

// From a file if `source` is a path, and else from its text.
nb::dict resolve_config(nb::handle source, const std::map<std::string, std::string>& auto_values,
                        const std::map<std::string, std::string>& overrides) {
  const ConfigOptions options{{auto_values.begin(), auto_values.end()}, {overrides.begin(), overrides.end()}};
  ResolvedConfig resolved = nb::isinstance<nb::str>(source)
                                ? ResolvedConfig::from_json(nb::cast<std::string>(source), options)
                                : ResolvedConfig::from_file(nb::cast<Path>(source), options);
  Config& config = resolved.config;
  for (const ResolvedConfig::Setting& setting : resolved.settings) {
    if (setting.name == "state" && setting.origin == "default") config.state = StatePrecision::compact;
  }
  nb::dict result;
  result["settings"] = config.to_json();
  result["groups"] = describe_groups(config);
  result["shards"] = config.zero_stage != 0;
  result["gradients"] = std::string(detail::kGradientModeNames.name(config.gradients));
  result["metrics_folder"] = config.metrics_folder;
  result["history_length"] = config.history_length;
  // That one is about C++, since the package writes the events itself.
  std::erase_if(resolved.notices,
                [](const std::string& notice) { return notice.starts_with("tensorboard:"); });
  result["notices"] = resolved.notices;
  return result;
}

void decode(const std::string& storage, const HostArray<const std::uint8_t>& codes,
            const HostArray<const std::uint8_t>& remainders, const HostArray<const std::uint8_t>& scales,
            const HostArray<const std::uint8_t>& root_scales, float root_offset,
            const HostArray<float>& values) {
  const detail::IeeeMode ieee;
  detail::decode_array({detail::storage_named(storage).value(), span_of(codes), span_of(remainders),
                        span_of(scales), span_of(root_scales), root_offset},
                       span_of(values));
}

std::optional<std::pair<std::int64_t, std::int64_t>> matrices_in(const Shape& shape) {
  const std::optional<detail::MatrixShape> matrix = detail::matrices_in(shape);
  return matrix ? std::optional(std::pair(matrix->rows, matrix->cols)) : std::nullopt;
}

void construct(Core* core, const std::vector<Weight>& weights, const std::vector<Group>& groups,
               const std::string& settings, int device, std::uintptr_t stream, nb::object transport,
               bool shards, nb::object lender, std::uintptr_t gomp_parallel) {
  Context context{.backend = device == kCpu ? Backend::cpu : Backend::cuda,
                  .device = std::max(device, 0),
                  .stream = pointer_at<void>(stream)};
  if (!transport.is_none()) context.world = communicator_over(std::move(transport), context.backend);
  if (shards) context.data_parallel = context.world;
  const auto products = lender.is_none() ? nullptr : std::make_shared<PythonProducts>(std::move(lender));
  const nb::gil_scoped_release released;
  new (core) Core(weights, groups, settings, context, products, gomp_parallel);
}

auto fields_of(const StepReport& report) {
  constexpr const char* kReasons[] = {"", "overflow", "norm_too_large", "vetoed", "spike"};
  return std::tuple(report.step, report.skipped, std::string(kReasons[static_cast<int>(report.skip_reason)]),
                    report.grad_norm, report.clip_factor, report.loss_scale, report.lr,
                    report.overflow_parameter, report.loss, report.tensor_norms);
}

auto last_step(const Core& core) {
  const auto call = core.enter();
  return fields_of(call->state.last_step(call->stepper.read_scalars()));
}

// It leaves a step's error for a call that all ranks make.
auto steps_after(const Core& core, std::int64_t step) {
  const std::vector<StepReport> reports = core.enter()->state.history(step);
  std::vector<decltype(fields_of({}))> steps(reports.size());
  std::ranges::transform(reports, steps.begin(), fields_of);
  return steps;
}

// The master, or else its average.
void read_whole(const Core& core, std::size_t parameter, bool average, const HostArray<float>& values) {
  const auto call = core.enter();
  const detail::StateStore& store = call->store;
  const detail::Entry& entry = call->table.entries().at(parameter);
  if (call->sharding.is_sharded(entry))
    call->stepper.require_nothing_taken(average ? "weight_average" : "master");
  const std::vector<float> whole = call->sharding.gather_whole(
      entry, average ? store.read_slot(entry, store.slot_count(entry), 0) : store.read_master(entry));
  if (whole.size() != values.size()) detail::fail("{} has {} elements", entry.label, whole.size());
  std::ranges::copy(whole, values.data());
}

void write_slots(Core& core, std::size_t parameter, const std::vector<HostArray<const float>>& slots) {
  std::vector<std::span<const float>> spans(slots.size());
  std::ranges::transform(slots, spans.begin(), span_of<const float>);
  core.write_slots(parameter, spans);
}

void save(const Core& core, const Path& path, const nb::bytes& user_data, int keep_last, bool background) {
  const SaveOptions options{
      .user_data = {user_data.c_str(), user_data.size()}, .keep_last = keep_last, .background = background};
  const nb::gil_scoped_release released;
  core.enter()->save(path, options);
}

auto load(const Core& core, const Path& path, bool optimizer_state, bool keep_settings, bool partial,
          bool grow_rows) {
  LoadReport report;
  {
    const nb::gil_scoped_release released;
    report = core.enter()->load(path,
                                {.optimizer_state = optimizer_state,
                                 .keep_settings = keep_settings,
                                 .partial = partial,
                                 .grow_rows = grow_rows},
                                detail::Start::from_weights);
  }
  return std::tuple(Path(report.path), report.step,
                    nb::bytes(report.user_data.data(), report.user_data.size()), report.missing,
                    report.reshaped, report.extra, report.grown);
}

void bind_steps(nb::class_<Core>& core) {
  core.def("set_threads", &Core::set_threads)
      .def("move_weights", &Core::move_weights)
      .def("set_grad_type", &Core::set_grad_type)
      .def("set_group", &Core::set_group)
      .def("group_memory", &Core::group_memory)
      .def("scales_loss",
           [](const Core& self) {
             const LossScaleConfig& scale = self.enter()->state.config().loss_scale;
             return scale.dynamic || scale.initial != 1;
           })
      .def("loss_scale_memory",
           [](const Core& self) {
             return Memory(address_of(&self.enter()->state.plan().scalars->loss_scale), sizeof(float));
           })
      .def("follow_scaler",
           [](const Core& self, std::uintptr_t scale, std::uintptr_t overflow) {
             self.enter()->state.follow_scaler(pointer_at<float>(scale), pointer_at<float>(overflow));
           })
      .def("report_loss", [](const Core& self, float loss) { self.enter()->state.report_loss(loss); })
      .def("report_loss_at",
           [](const Core& self, std::uintptr_t loss) {
             self.enter()->state.report_loss(pointer_at<const float>(loss));
           })
      .def("step", &Core::step, WithoutGil())
      .def("last_step", last_step, WithoutGil())
      .def("steps_after", steps_after, WithoutGil());
}

void bind_taking(nb::class_<Core>& core) {
  core.def("take_grad", &Core::take_grad, WithoutGil())
      .def("has_taken", &Core::has_taken)
      .def("fill_in_missing", &Core::fill_in_missing, WithoutGil())
      .def("is_mid_step",
           [](const Core& self) { return self.enter()->stepper.arrivals().first() != nullptr; })
      .def("require_nothing_taken",
           [](const Core& self, const std::string& call) {
             self.enter()->stepper.require_nothing_taken(call);
           })
      .def("step_with_taken", &Core::step_with_taken, WithoutGil())
      .def(
          "discard_taken", [](const Core& self) { self.enter()->stepper.zero_grad(); }, WithoutGil())
      .def("gradient_bytes", [](const Core& self) { return self.enter()->stepper.gradient_bytes(); })
      .def("releases",
           [](const Core& self) { return self.enter()->state.config().gradients == GradientMode::released; });
}

void bind_state(nb::class_<Core>& core) {
  core.def("arrays", &Core::arrays)
      .def("average", &Core::average)
      .def("restart_average", &Core::restart_average)
      .def("has_average", [](const Core& self) { return self.enter()->store.has_average(); })
      .def("number", &Core::number)
      .def("feeds_back", &Core::feeds_back)
      .def("owned", &Core::owned)
      .def("state_bytes", [](const Core& self) { return self.enter()->store.bytes(); })
      .def("read_whole", read_whole, nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil())
      .def("write_master",
           [](Core& self, std::size_t parameter, const HostArray<const float>& values) {
             self.write_master(parameter, span_of(values));
           })
      .def("write_slots", write_slots)
      .def("progress", &Core::progress, WithoutGil())
      .def("restore", &Core::restore)
      .def("settings", [](const Core& self) { return self.enter()->state.config().to_json(); })
      .def("groups", &Core::groups)
      .def("save", save)
      .def("load", load)
      .def(
          "wait_for_save",
          [](const Core& self) {
            const auto call = self.enter();
            finish_background_save(call->resume, call->ranks.world());
          },
          WithoutGil());
}

void bind_storages(nb::module_& module) {
  std::map<std::string, std::int64_t> moment_bytes;
  std::map<std::string, std::pair<int, std::string>> remainders;
  for (int index = 0; index < static_cast<int>(detail::Storage::none); ++index) {
    const auto storage = static_cast<detail::Storage>(index);
    const detail::StorageTraits traits = traits_of(storage);
    if (is_among(storage, (detail::kSlotStorages & ~detail::kPlainStorages) | detail::kPackedStorages)) {
      moment_bytes.emplace(name_of(storage), stored_bytes(storage, 1).codes);
    } else if (traits.remainder_bytes != 0) {
      remainders.emplace(name_of(storage), std::pair(traits.remainder_bytes, detail::name_of(traits.code)));
    }
  }
  module.attr("block") = detail::kStateBlock;
  module.attr("moment_bytes") = moment_bytes;
  module.attr("remainders") = remainders;
}

void bind_all(nb::module_& module) {
  nb::set_leak_warnings(false);  // PyTorch may keep a view of the state until after Python has ended
  module.attr("version") =
      fmt::format("{}.{}.{}", FP8OPT_VERSION_MAJOR, FP8OPT_VERSION_MINOR, FP8OPT_VERSION_PATCH);
  bind_storages(module);
  bind_errors(module);
  bind_log(module);
  module.def("run_command", run_command);
  module.def("has_checkpoint", [](const Path& path) { return has_checkpoint(path); });
  module.def("resolve_config", resolve_config);
  module.def("choose_groups", choose_groups);
  module.def("check_group", check_group);
  module.def("matrices_in", matrices_in);
  module.attr("adamw_patterns") = MuonConfig{}.adamw_patterns;
  module.def("check_progress", check_progress);
  module.def("view_bytes", view_bytes);
  module.def("decode", decode, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().noconvert());

  nb::class_<Core> core(module, "Core");
  core.def("__init__", construct, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::arg().none(), nb::arg());
  bind_steps(core);
  bind_taking(core);
  bind_state(core);
}

}  // namespace
}  // namespace fp8opt::python

NB_MODULE(_native, module) { fp8opt::python::bind_all(module); }
