// Streams: queues of work that runs only when something waits for it.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "core.hpp"

namespace gpusim {

struct Capture;
struct Context;
class Stream;

// Holds copies of all that it needs and nothing of its queue, so a graph can run it again.
struct Work {
  std::string name;
  std::function<void()> run;
  std::function<bool()> ready = nullptr;  // For work that needs another rank.
};

// The point in a stream that follows its first `position` pieces of work.
struct Marker {
  std::shared_ptr<Stream> stream;
  uint64_t position;

  bool reached() const;
  // Runs the work before this point and the work which that waits for, and no other.
  // Gives up, with false, at work that is not ready.
  bool advance() const;
  // The same, but waits for such work. Meanwhile other threads may change any state.
  void reach() const;
  // The same on behalf of the caller, who is then told of any fault.
  void synchronise() const;
  // Refuses with NOT_READY when first asked, then advances, so that a polling loop ends.
  void poll() const;
};

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(std::shared_ptr<Context> context, bool blocking)
      : context(std::move(context)), blocking(blocking) {}

  // During a capture the work goes to that, and is not counted.
  Marker enqueue(Work work, std::vector<Marker> after = {});
  void count(int64_t& counter) const { counter += !capture; }
  Marker end() { return {shared_from_this(), finished_ + queue_.size()}; }

  const std::shared_ptr<Context> context;
  const bool blocking;
  bool destroyed = false;
  std::shared_ptr<Capture> capture;

 private:
  friend Marker;

  struct Queued {
    Work work;
    std::vector<Marker> after;
  };

  bool run_next();

  std::deque<Queued> queue_;
  uint64_t finished_ = 0;
  uint64_t polled_ = 0;
};

// Refuses if the stream's context has faulted. Handle 0 is the current context's legacy stream.
std::shared_ptr<Stream> find_stream(CUstream handle);

}  // namespace gpusim
