#include <nlohmann/json.hpp>

#include "doctor/report.hpp"
#include "kvferry/detail/identity.hpp"
#include "kvferry/version.hpp"

namespace kvferry::tools {
namespace {

using Json = nlohmann::ordered_json;

Json orNull(std::optional<std::uint64_t> value) { return value ? Json(*value) : Json(); }
Json orNull(std::string const& text) { return text.empty() ? Json() : Json(text); }

Json objectOf(Gpu const& gpu) {
  auto peers = Json::array();
  for (auto const peer : gpu.peers) peers.push_back(peer.toString());
  return {{"memory", gpu.memory.toString()}, {"name", gpu.info.name},        {"uuid", gpu.info.uuid},
          {"pci_bus_id", gpu.info.pciBusId}, {"bytes", gpu.info.totalBytes}, {"peer_access", peers}};
}

Json objectOf(RdmaPort const& port) {
  return {{"name", port.name}, {"state", port.state}, {"link_layer", port.linkLayer}, {"rate", port.rate}};
}

Json objectOf(Limits const& limits) {
  return {{"available_bytes", limits.availableBytes},   {"cgroup_bytes", orNull(limits.cgroupBytes)},
          {"locked_bytes", orNull(limits.lockedBytes)}, {"dev_shm_bytes", orNull(limits.sharedMemoryBytes)},
          {"open_files", orNull(limits.openFiles)},     {"cores", limits.cores}};
}

Json objectOf(Trial const& trial) {
  if (trial.error) {
    return {{"asked", toString(trial.asked)},
            {"error", {{"code", toString(trial.error->code())}, {"message", trial.error->what()}}}};
  }
  return {{"asked", toString(trial.asked)},
          {"memory", trial.memory.toString()},
          {"path", toString(trial.route.path)},
          {"link", toString(trial.route.link)},
          {"reason", trial.route.reason},
          {"encrypted", trial.route.encrypted},
          {"bytes_per_second", trial.rate ? Json(*trial.rate) : Json()}};
}

/// What the peer said of itself.
Json answerOf(PeerCheck const& check) {
  Json object{{"address", check.address}};
  if (!check.httpAddress.empty()) object["http"] = check.httpAddress;
  if (auto const& peer = check.description) {
    object.update({{"advertised", peer->descriptor.address},
                   {"model", peer->spec.model},
                   {"revision", peer->spec.revision},
                   {"identity", peer->spec.identity},
                   {"weights_identified", detail::identifiesWeights(peer->spec)},
                   {"parallel", peer->descriptor.topology.toString()},
                   {"rank", peer->descriptor.rank},
                   {"gpu", peer->gpu}});
  }
  return object;
}

Json objectOf(PeerCheck const& check) {
  auto object = answerOf(check);
  if (!check.advertisingProblem.empty()) object["advertising_problem"] = check.advertisingProblem;
  object.update(objectOf(check.trial));
  return object;
}

Json objectOf(PairCheck const& pair) {
  return {{"generation", answerOf(pair.generation)}, {"problem", orNull(pair.cause)}, {"only_direct", pair.onlyDirect}};
}

Json objectOf(Advice const& advice) { return {{"finding", advice.finding}, {"change", advice.change}}; }

template <class Item>
Json describeEach(std::vector<Item> const& items) {
  auto list = Json::array();
  for (auto const& item : items) list.push_back(objectOf(item));
  return list;
}

}  // namespace

std::string toJson(Diagnosis const& diagnosis) {
  auto const& inventory = diagnosis.inventory;
  Json object{
      {"ok", diagnosis.healthy()},
      {"version", version()},
      {"gpus", describeEach(inventory.gpus)},
      {"why_no_gpu", orNull(inventory.whyNoGpu)},
      {"ucx",
       {{"version", orNull(inventory.ucx.version)},
        {"devices", inventory.ucx.devices},
        {"cuda", inventory.ucx.cuda},
        {"gpu_direct_rdma", inventory.ucx.gpuDirectRdma},
        {"why_unusable", orNull(inventory.whyNoUcx)}}},
      {"rdma", describeEach(inventory.rdmaPorts)},
      {"nccl", {{"version", orNull(inventory.nccl.version)}, {"why_unusable", orNull(inventory.nccl.whyUnavailable)}}},
      {"limits", objectOf(inventory.limits)},
      {"variables", inventory.variables}};
  if (diagnosis.peer) {
    object["peer"] = objectOf(*diagnosis.peer);
  } else {
    object["local_pairs"] = describeEach(diagnosis.localPairs);
  }
  if (diagnosis.pair) object["pair"] = objectOf(*diagnosis.pair);
  object["advice"] = describeEach(adviseOn(diagnosis));
  return object.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace kvferry::tools
