// How the Loop gets the rows of images. A tower runs only when a sequence is about to reach rows
// that neither the prefix cache nor the encoder has.

#include "engine/run/loop.h"

namespace lanner {
namespace {

struct ImageNeeds {
  bool was_fed = false;
  bool has_rows_to_run = false;
  std::shared_ptr<const TiledImage> missing;
};

// Gives the sequence the images that start within `reach` rows, and takes back those it has passed.
ImageNeeds feed(Sequence& sequence, const TiledImages& images, ImageEncoder& encoder, int reach) {
  ImageNeeds needs;
  for (PromptSpan& span : sequence.spec.spans) {
    if (span.end() <= sequence.scheduled) {
      span.floats.reset();
      continue;
    }
    if (span.first_row == 0 && span.first - sequence.scheduled >= reach) break;
    if (!span.floats) {
      span.floats = encoder.find(*images[span.image]);
      if (!span.floats) {
        needs.missing = images[span.image];
        break;
      }
      needs.was_fed = true;
    }
    needs.has_rows_to_run = true;
  }
  return needs;
}

}  // namespace

// True if a sequence may now run further. Requests take turns at the tower, an image each.
bool Loop::feed_images() {
  if (!encoder_) return false;
  if (encoder_->collect()) {
    const std::lock_guard lock(mutex_);
    ++statistics_.encoded_images;
  }
  const int step_rows = options_.scheduler.limits.rows;
  bool was_fed = false, is_awaited = false;
  int backlog = 0;
  CheckedRequest* first = nullptr;
  std::shared_ptr<const TiledImage> next;
  for (const auto& sequence : scheduler_.batch()) {
    const std::vector<PromptSpan>& spans = sequence->spec.spans;
    if (sequence->removed || spans.empty()) continue;
    if (sequence->scheduled >= spans.back().end() && !spans.back().floats) continue;
    CheckedRequest& request = *static_cast<Generation*>(sequence->owner)->job->request;
    const ImageNeeds needs = feed(*sequence, request.images, *encoder_, step_rows);
    was_fed |= needs.was_fed;
    if (needs.has_rows_to_run) backlog += sequence->ready_rows();
    if (!needs.missing) continue;
    is_awaited |= encoder_->current() && encoder_->current()->key == needs.missing->key;
    if (request.image_ticket == 0) request.image_ticket = ++image_tickets_;
    if (!first || request.image_ticket < first->image_ticket)
      first = &request, next = needs.missing;
  }

  if (encoder_->current()) {
    if (!is_awaited) encoder_->abandon();
  } else if (first && backlog < step_rows) {  // rows that wait for a step take memory
    first->image_ticket = 0;
    // The step in flight should not have its tokens held back.
    while (!encoder_->has_own_thread() && steps_in_flight_ > 0) complete_step();
    encoder_->start(std::move(next), [this] { wake(); });
  }
  return was_fed;
}

}  // namespace lanner
