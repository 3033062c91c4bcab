// The list "fp8opt.groups".
#include "runtime/config/group_keys.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

class GroupReader {
 public:
  GroupReader(Reading& reading, const ConfigEntry& entry) : reading_(reading), section_(entry) {}

  ParameterGroup read_all() {
    const ConfigEntry name = section_.required("name");
    read(name, group_.name);
    reading_.set_origin_of_part(fmt::format("groups[{}].name", reading_.config().groups.size()),
                                name.origin());
    for_each_group_key(group_, [&](std::string_view key, auto& member) { take(section_[key], key, member); });
    read_both_betas(section_["betas"]);
    read_own_optimizer(section_["optimizer"]);
    if (const ConfigEntry muon = section_["muon"]) read_members(muon, fields_of(own_muon(), true));
    section_.finish();
    return std::move(group_);
  }

 private:
  void note_origin(std::string_view setting, const ConfigEntry& entry) {
    reading_.set_origin_of_part(std::string(setting) + of_group(group_), entry.origin());
  }

  template <class T>
  void take(const ConfigEntry& entry, std::string_view setting, T& member) {
    if (!entry) return;
    read(entry, member);
    note_origin(setting, entry);
  }

  // A null unsets an optional field.
  void read_members(const ConfigEntry& object, const std::vector<Field>& fields) {
    Section section(object);
    for (const Field& field : fields) {
      const ConfigEntry member = section[key_of(field)];
      const bool is_there = member || member.is(Value::Kind::null);
      note_origin(field.name, is_there ? member : object);
      if (is_there) field.set(member, field.address);
    }
    section.finish();
  }

  void read_both_betas(const ConfigEntry& entry) {
    if (!entry) return;
    if (group_.beta1 || group_.beta2) entry.refuse("beta1 or beta2 is given too");
    const std::vector<ConfigEntry> betas = two_betas(entry);
    note_origin("beta1", betas[0]);
    note_origin("beta2", betas[1]);
    group_.beta1 = betas[0].number();
    group_.beta2 = betas[1].number();
  }

  MuonConfig& own_muon() { return group_.muon ? *group_.muon : group_.muon.emplace(reading_.config().muon); }

  // With "params" it is a section as DeepSpeed's, and otherwise the fields of an OptimizerConfig.
  void read_own_optimizer(const ConfigEntry& entry) {
    if (!entry) return;
    if (entry.value().find("params") == nullptr)
      return read_members(entry, fields_of(group_.optimizer.emplace<OptimizerConfig>()));
    Reading apart;
    read_optimizer(apart, entry);
    check_per_head(apart, entry, !group_.split.empty());
    const ResolvedConfig resolved = apart.finish();
    for (const std::string& notice : resolved.notices) reading_.notice(notice);
    group_.optimizer = resolved.config.optimizer;
    if (resolved.config.optimizer.type != OptimizerType::muon) return;
    own_muon().momentum = resolved.config.muon.momentum;
    own_muon().adamw_lr = resolved.config.muon.adamw_lr;
  }

  Reading& reading_;
  Section section_;
  ParameterGroup group_;
};

}  // namespace

void read_groups(Reading& reading, const ConfigEntry& entry) {
  if (!reading.given(entry)) return;
  std::vector<ParameterGroup>& groups = reading.config().groups;
  for (const ConfigEntry& item : entry.list()) groups.push_back(GroupReader(reading, item).read_all());
  reading.set_origin(&groups, entry.origin());
}

}  // namespace fp8opt::detail
