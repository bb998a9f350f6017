#include "runtime/condition_poller.hpp"

#include <optional>
#include <utility>

namespace kvferry::detail::transceiver {

class ConditionPoller::StandIn final : public Gate, public std::enable_shared_from_this<StandIn> {
 public:
  StandIn(ConditionPoller& poller, std::shared_ptr<Gate> gate) : gate(std::move(gate)), poller_(poller) {}
  ~StandIn() override {
    poller_.callbacks_.tryPost([dropped = std::move(gate)] {});
  }

  bool isOpen() override {
    if (error) throw Error(*error);
    if (!open && !std::exchange(asking, true)) poller_.polled_.push_back(weak_from_this());
    return open;
  }

  std::shared_ptr<Gate> gate;
  bool asking = false;
  bool open = false;
  std::optional<Error> error;

 private:
  ConditionPoller& poller_;
};

std::shared_ptr<Gate> ConditionPoller::wrap(std::shared_ptr<Gate> gate) {
  if (!gate || !gate->runsCallersCode()) return gate;
  return std::make_shared<StandIn>(*this, std::move(gate));
}

void ConditionPoller::flush(ControlPlane& control) {
  struct Question {
    std::weak_ptr<StandIn> asker;
    std::shared_ptr<Gate> gate;
    bool open = false;
    std::optional<Error> error;
  };
  std::vector<Question> questions;
  for (auto const& asker : std::exchange(polled_, {})) {
    if (auto const standIn = asker.lock()) questions.push_back({asker, standIn->gate});
  }
  if (questions.empty()) return;
  callbacks_.post([&control, questions = std::move(questions)]() mutable {
    for (auto& question : questions) {
      try {
        question.open = std::exchange(question.gate, nullptr)->isOpen();
      } catch (Error const& error) {
        question.error = error;
      }
    }
    control.post([answers = std::move(questions)] {
      for (auto const& answer : answers) {
        auto const standIn = answer.asker.lock();
        if (!standIn) continue;
        standIn->asking = false;
        standIn->open = answer.open;
        standIn->error = answer.error;
      }
    });
  });
}

}  // namespace kvferry::detail::transceiver
