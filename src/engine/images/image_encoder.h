#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "engine/images/image_tiler.h"
#include "program/executor.h"

namespace lanner {

struct EncoderOptions {
  std::vector<int> pages;  // of the tower's cache, if it has one
  // On a CPU an image can take a minute, and other requests must go on meanwhile.
  bool has_own_thread;
  int64_t kept_bytes;
};

// Runs a tower on one image at a time, and keeps the rows of recent ones. One thread makes all
// calls.
class ImageEncoder {
 public:
  using Floats = std::shared_ptr<const std::vector<float>>;

  ImageEncoder(std::shared_ptr<const Tower> tower, std::unique_ptr<Executor> executor,
               EncoderOptions options);
  ~ImageEncoder();

  // Null unless they are kept.
  Floats find(const TiledImage& image) { return recent_.find(image.key); }

  bool has_own_thread() const { return options_.has_own_thread; }
  // The image that was started and not yet collected, or null.
  const TiledImage* current() const { return current_.get(); }
  // Calls `done`, on any thread, once there is something to collect.
  void start(std::shared_ptr<const TiledImage> image, std::function<void()> done);
  // The current image stops after the tile at hand, and may give nothing.
  void abandon() { abandoned_ = true; }
  // Keeps the current image's rows if they are done. True if it did. Throws what the tower threw.
  bool collect();

  // For measurements, while there is no current image: on this thread, keeping nothing.
  Floats encode(const TiledImage& image);
  Executor& executor() { return *executor_; }

 private:
  const StepResult& run_step();

  std::shared_ptr<const Tower> tower_;
  Step step_;
  std::unique_ptr<Executor> executor_;
  EncoderOptions options_;
  RecentItems<std::vector<float>> recent_;

  std::shared_ptr<const TiledImage> current_;
  std::future<Floats> result_;
  std::atomic<bool> abandoned_ = false;
  std::jthread thread_;
};

}  // namespace lanner
