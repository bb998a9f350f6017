#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "harness/report.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {

using Json = nlohmann::ordered_json;

void writeTrace(BenchmarkRank const& self, std::vector<TraceEvent> const& mine, std::string const& file) {
  auto& world = self.world;
  auto const earliest = std::ranges::min_element(mine, {}, &TraceEvent::begin);
  auto const origin =
      std::ranges::min(world.allGatherValues(mine.empty() ? Duration::max() : world.sharedTime(earliest->begin)));

  auto const label = [&](char const* kind, std::size_t track, std::string const& name) {
    return Json{{"ph", "M"}, {"name", kind}, {"pid", world.rank()}, {"tid", track}, {"args", {{"name", name}}}}.dump();
  };
  auto text = label("process_name", 0, self.name());

  // A lane has several chunks in one stage at a time, and slices on a track may not overlap, so it gets several rows.
  constexpr std::size_t kStages = 4;
  constexpr std::size_t kRows = 1000;
  std::map<std::size_t, std::vector<TimePoint>> rowEnds;
  auto events = mine;
  std::ranges::sort(events, {}, &TraceEvent::begin);
  for (auto const& event : events) {
    auto const group = event.lane * kStages + static_cast<std::size_t>(event.stage);
    auto& ends = rowEnds[group];
    auto const free = std::ranges::find_if(ends, [&](TimePoint end) { return end <= event.begin; });
    auto const row = static_cast<std::size_t>(free - ends.begin());
    auto const track = 1 + group * kRows + row;
    if (row == ends.size()) {
      ends.emplace_back();
      text += ",\n" + label("thread_name", track, fmt::format("lane {} {}", event.lane, toString(event.stage)));
    }
    ends[row] = event.end;
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"id":{},"bytes":{}}}}})",
        toString(event.stage), world.rank(), track, inMicroseconds(world.sharedTime(event.begin) - origin),
        inMicroseconds(event.end - event.begin), Json(event.id).dump(), event.bytes);
  }

  auto const all = world.gather(text);
  if (world.rank() != 0) return;
  std::ofstream output(file);
  output << R"({"displayTimeUnit":"ms","traceEvents":[)";
  for (auto const& part : all) output << (&part == all.data() ? "\n" : ",\n") << part;
  if (!(output << "\n]}\n").flush()) detail::failSystem(fmt::format("cannot write '{}'", detail::printable(file)));
}

}  // namespace kvferry::benchmarks
