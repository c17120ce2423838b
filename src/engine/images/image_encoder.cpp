#include "engine/images/image_encoder.h"

#include <algorithm>
#include <future>
#include <numeric>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "models/vision/tower.h"

namespace lanner {

ImageEncoder::ImageEncoder(std::shared_ptr<const Tower> tower, std::unique_ptr<Executor> executor,
                           EncoderOptions options)
    : tower_(std::move(tower)),
      executor_(std::move(executor)),
      options_(std::move(options)),
      recent_(options_.kept_bytes) {
  for (const int count : options_.pages) {
    std::vector<int32_t>& table = step_.pages.emplace_back(count);
    std::iota(table.begin(), table.end(), 0);
  }
}

ImageEncoder::~ImageEncoder() { abandon(); }

void ImageEncoder::start(std::shared_ptr<const TiledImage> image, std::function<void()> done) {
  auto task =
      std::make_shared<std::packaged_task<Floats()>>([this, image] { return encode(*image); });
  std::future<Floats> result = task->get_future();
  const auto work = [task, done = std::move(done)] {
    (*task)();
    done();
  };
  abandoned_ = false;
  try {
    if (has_own_thread()) thread_ = std::jthread(work);
  } catch (const std::system_error&) {
    throw std::bad_alloc();  // for its stack; the engine survives that
  }
  if (!has_own_thread()) work();
  result_ = std::move(result);
  current_ = std::move(image);
}

bool ImageEncoder::collect() {
  if (!current_ || result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    return false;
  const CacheScope key = std::exchange(current_, nullptr)->key;
  const Floats floats = result_.get();
  if (floats) recent_.add(key, floats, std::ssize(*floats) * int64_t{sizeof(float)});
  return floats != nullptr;
}

ImageEncoder::Floats ImageEncoder::encode(const TiledImage& image) {
  auto floats = std::make_shared<std::vector<float>>();
  size_t filled = 0;
  for (const Image& tile : image.tiles) {
    if (abandoned_) return nullptr;
    tower_->describe(tile, step_);
    const size_t rows = step_.outputs.size(), count = rows * tower_->row_floats();
    floats->reserve(image.tiles.size() * count);
    // New memory is slow to touch, which can be done while the device works.
    std::future<void> room = std::async([&] { floats->resize(filled + count); });
    const StepResult& result = run_step();
    room.get();
    for (size_t row = 0; row < rows; ++row) {
      for (const std::vector<float>& values : result.values) {
        const size_t width = values.size() / rows;
        std::copy_n(&values[row * width], width, &(*floats)[filled]);
        filled += width;
      }
    }
  }
  return floats;
}

// The engine recovers from std::bad_alloc, but an executor that has thrown it is in no known state.
const StepResult& ImageEncoder::run_step() {
  try {
    executor_->submit(step_);
    executor_->sample({});
    return executor_->wait();
  } catch (const std::bad_alloc&) {
    fail("memory ran out while an image was encoded");
  }
}

}  // namespace lanner
