#include "fp8opt/config.h"
#include "runtime/config/fields.h"
#include "tools/cli/command.h"
#include "tools/cli/config/cells.h"

namespace fp8opt::cli {
namespace {

Cell kept_layers_cell(const Recipe& recipe) {
  if (!recipe.first_last_layers_bf16) return {};
  return fmt::format("{} + {}", recipe.num_layers_at_start_in_bf16, recipe.num_layers_at_end_in_bf16);
}

std::string_view explanation_of(const TensorFormat& weights) {
  if (detail::format_of(weights.dtype).bits >= 16) return "Everything is computed in 16 bits.";
  switch (weights.scaling) {
    case Scaling::delayed: return "Each tensor has one scale, from the largest magnitudes of earlier steps.";
    case Scaling::block_128x128:
      return "Weights have a scale for each 128x128 tile, and activations and gradients for each 128 values.";
    case Scaling::mxfp8:
      return "Each 32 values share a power-of-two scale. It needs compute capability 10.0.";
    case Scaling::nvfp4_16x16:
      return "Four-bit values have an E4M3 scale for each block and one for the tensor. "
             "It needs compute capability 10.0.";
    default: return "Each tensor has one scale, from its present largest magnitude.";
  }
}

std::string loss_scale_text(const LossScaleConfig& scale) {
  if (!scale.dynamic) return scale.initial == 1 ? "none" : fmt::format("static, {}", scale.initial);
  return fmt::format("dynamic from {}, growing after {} clean steps", scale.initial, scale.window);
}

void list_recipes(Report& report) {
  Table table{{"name", "weights", "gradients", "kept_layers", "fp8_gather"}};
  for (const Recipe& recipe : Recipe::built_in()) {
    table.rows.push_back({recipe.name, format_cell(recipe.weight_format()),
                          format_cell(recipe.gradient_format()), kept_layers_cell(recipe),
                          recipe.fp8_param_gather});
  }
  report.table("recipes", std::move(table));
  report.line("`fp8opt recipes NAME` explains one.");
}

void list_fields(Report& report, Recipe recipe) {
  Table table{{"field", "value"}};
  for (const detail::Field& field : detail::fields_of(recipe)) {
    if (field.address == &recipe.name) continue;
    table.rows.push_back({field.name.substr(field.name.find('.') + 1), setting_cell(field.text())});
  }
  report.table("fields", std::move(table));
  report.line(
      "The autocast, pipeline and attention fields are for the training loop; "
      "the library does not act on them.");
}

void explain(Report& report, const Recipe& recipe) {
  Config config;
  config.set_recipe(recipe);
  const bool gathered = recipe.fp8_param_gather;
  report.field("name", recipe.name);
  report.field("summary", explanation_of(recipe.weight_format()));
  report.field("weights", format_cell(recipe.weight_format()));
  report.field("activations", format_cell(recipe.activation_format()));
  report.field("gradients", format_cell(recipe.gradient_format()));
  report.field("stored_weights",
               format_cell(gathered ? recipe.weight_format() : TensorFormat{recipe.dtype()}));
  report.field("other_parameters", format_cell({recipe.dtype()}));
  report.field("kept_layers", kept_layers_cell(recipe));
  report.field("reduction", format_cell({config.communication_dtype.value_or(recipe.dtype())}));
  report.field("loss_scale", loss_scale_text(config.loss_scale));
  list_fields(report, recipe);
}

class RecipesCommand : public Command {
 public:
  Usage usage() override {
    return {"List the precision recipes, or explain one",
            {{"NAME", &name_, "The recipe to explain. Default: list them all."}},
            "A recipe says in which number formats a model is trained, how they are scaled, and which layers "
            "stay in 16 bits. Give its name to --recipe, or as fp8opt.recipe in a configuration file.",
            {"fp8opt recipes", "fp8opt recipes bf16_with_mxfp8_mixed"}};
  }

  ExitCode run(Report& report) override {
    if (name_.empty()) {
      list_recipes(report);
    } else {
      explain(report, Recipe::named(name_));
    }
    return ExitCode::fine;
  }

 private:
  std::string name_;
};

}  // namespace

std::unique_ptr<Command> make_recipes_command() { return std::make_unique<RecipesCommand>(); }

}  // namespace fp8opt::cli
