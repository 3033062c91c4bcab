#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "tests/checkpoint/scratch.h"
#include "tests/support/model.h"
#include "tests/support/products.h"
#include "tests/tools/run_json.h"

namespace fp8opt::test {

// Runs of two tensors, whose gradients are Gaussian times what `size` says of the step and the tensor.
class Doctor : public testing::Test {
 protected:
  using Size = std::function<double(int step, int tensor)>;

  std::vector<std::string> findings_after(int steps, const Size& size) {
    std::filesystem::remove_all(path());
    train(steps, size);
    return findings_at(path());
  }

  void train(int steps, const Size& size, const std::string& resumed = "", const LoadOptions& options = {}) {
    Model model({{"first", gaussian(4096, 1, 0.02), weight_}, {"second", gaussian(4096, 2, 0.02), weight_}},
                with_products({.threads = 1}));
    model[0].parameter.shape = model[1].parameter.shape = {64, 64};
    FP8Optimizer optimizer = model.optimizer(config_);
    const int first = resumed.empty() ? 1 : static_cast<int>(optimizer.load(resumed, options).step) + 1;
    const std::vector<float> noise = gaussian(4096 + 400 * 13, 3);
    const SaveOptions saving{.keep_last = save_every_ == 0 ? 0 : 100};
    try {
      for (int step = first; step <= steps; ++step) {
        for (int tensor = 0; tensor < 2; ++tensor) {
          auto* grad = static_cast<float*>(model[tensor].grad.view().data);
          const double factor = size(step, tensor) * optimizer.loss_scale();
          for (int i = 0; i < 4096; ++i) {
            const double value = noise[step * noise_shift_ + i] * factor;
            grad[i] = std::abs(value) > 65504 ? INFINITY : static_cast<float>(value);  // as fp16 would
          }
          if (config_.gradients != GradientMode::borrowed)
            optimizer.take_grad(model[tensor].parameter.name, model[tensor].grad.view());
        }
        if (loss_) optimizer.report_loss(static_cast<float>(loss_(step) + loss_noise_ * noise[step]));
        if (step >= first_veto_) optimizer.measure();
        step >= first_veto_ ? optimizer.skip() : optimizer.step();
        if (save_every_ != 0 && step % save_every_ == 0 && step != steps) optimizer.save(path(), saving);
      }
    } catch (const LossScaleError&) {
      stopped_at_floor_ = true;
    }
    optimizer.save(path(), saving);
  }

  std::vector<std::string> findings_at(const std::string& checkpoint) {
    const CliResult result = run_cli({"doctor", checkpoint, "--json"});
    whole_report_ = Json::parse(result.out);
    report_ = whole_report_["findings"];
    std::vector<std::string> ids;
    for (const Json& finding : report_) ids.push_back(finding["id"]);
    EXPECT_EQ(result.status, ids.empty() ? 0 : 1);
    return ids;
  }

  std::string path() const { return scratch_ / "c"; }
  std::string evidence() const { return report_.at(0)["evidence"]; }
  std::string advice() const { return report_.at(0)["try"]; }

  static double steady(int /*step*/, int /*tensor*/) { return 0.005; }

  Scratch scratch_;
  Config config_{.loss_scale = {.dynamic = true, .initial = 0x1p32, .window = 30}, .gradient_clipping = 1};
  DType weight_ = DType::e4m3;
  std::function<double(int step)> loss_;  // to which a little noise is added
  double loss_noise_ = 0.02;
  int noise_shift_ = 13;  // 0 gives every step the same gradient
  int save_every_ = 0;
  int first_veto_ = INT_MAX;
  Json whole_report_;
  Json report_;
  bool stopped_at_floor_ = false;
};

}  // namespace fp8opt::test
