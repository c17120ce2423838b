#include "engine/images/image_prompt.h"

#include <algorithm>

#include "engine/request.h"
#include "engine/run/prompt_length.h"
#include "models/vision/tower.h"

namespace lanner {
namespace {

std::vector<ImageLayout> layouts_of(const ModelText& model, std::span<const ImageFile> images) {
  if (!model.tower) {
    fail<InvalidRequest>("{} cannot be seen: {}", images.front().name(), model.why_no_images);
  }
  std::vector<ImageLayout> layouts;
  for (const ImageFile& image : images) layouts.push_back(model.tower->lay_out(image.size()));
  return layouts;
}

void require_placeholders(const Tower& tower, size_t found, size_t images) {
  if (found == images) return;
  fail<InvalidRequest>(
      "the request has {} images, but its prompt has {} of {}, which marks each one", images, found,
      tower.placeholder);
}

// Those that the template wrote. A user's own stay text.
std::vector<size_t> find_placeholders(const MarkedText& chat, std::string_view placeholder) {
  std::vector<size_t> places;
  for (size_t at = chat.text.find(placeholder); at != std::string::npos;
       at = chat.text.find(placeholder, at + placeholder.size())) {
    const auto next = std::ranges::upper_bound(chat.from_request, at, {}, &ByteRange::end);
    if (next == chat.from_request.end() || next->begin >= at + placeholder.size())
      places.push_back(at);
  }
  return places;
}

// `tokens` has one row token for each span.
ImagePrompt with_rows(const ModelText& model, std::span<const Token> tokens,
                      std::span<const ImageLayout> layouts, int context) {
  const Tower& tower = *model.tower;
  const Token row_token = model.tokenizer.find(tower.row_token).value();
  ImagePrompt prompt;
  size_t length = tokens.size();
  for (int image = 0; image < std::ssize(layouts); ++image) {
    int first_row = 0;
    for (const Grid& grid : layouts[image].spans) {
      prompt.spans.push_back({.rows = grid.count(),
                              .columns = tower.input.has_grid_positions() ? grid.columns : 0,
                              .is_whole = tower.input.sight != ImageInput::Sight::None,
                              .token = tower.input.looked_up,
                              .image = image,
                              .first_row = first_row,
                              .row_floats = tower.row_floats()});
      first_row += grid.count();
      length += grid.count() - 1;
    }
  }
  if (std::ranges::count(tokens, row_token) != std::ssize(prompt.spans)) {
    fail<InvalidRequest>("the prompt has {} outside its images", tower.row_token);
  }
  if (length > static_cast<size_t>(context)) throw PromptTooLong(length, context, context);

  auto span = prompt.spans.begin();
  for (const Token token : tokens) {
    if (token != row_token) {
      prompt.tokens.push_back(token);
      continue;
    }
    span->first = static_cast<int>(prompt.tokens.size());
    if (span != prompt.spans.begin()) span->rope_shift = span[-1].shift_after();
    prompt.tokens.resize((span++)->end(), token);
  }
  return prompt;
}

}  // namespace

// The text changes before it is tokenized, since an image's newlines may merge with those beside
// it.
ImagePrompt expand_images(const ModelText& model, const MarkedText& chat,
                          std::span<const ImageFile> images, int context) {
  const std::vector<ImageLayout> layouts = layouts_of(model, images);
  const std::string& placeholder = model.tower->placeholder;
  const std::vector<size_t> places = find_placeholders(chat, placeholder);
  require_placeholders(*model.tower, places.size(), images.size());

  MarkedText expanded;
  size_t copied = 0;
  auto range = chat.from_request.begin();
  const auto copy_to = [&](size_t end) {
    const size_t start = expanded.text.size();
    for (; range != chat.from_request.end() && range->end <= end; ++range) {
      expanded.from_request.push_back({start + range->begin - copied, start + range->end - copied});
    }
    expanded.text.append(chat.text, copied, end - copied);
  };
  for (size_t i = 0; i < places.size(); ++i) {
    copy_to(places[i]);
    expanded.text += layouts[i].text;
    copied = places[i] + placeholder.size();
  }
  copy_to(chat.text.size());
  const std::vector<Token> tokens = encode_prompt(model.tokenizer, expanded.text, context,
                                                  {.from_request = expanded.from_request});
  return with_rows(model, tokens, layouts, context);
}

ImagePrompt expand_images(const ModelText& model, std::span<const Token> prompt,
                          std::span<const ImageFile> images, int context) {
  const std::vector<ImageLayout> layouts = layouts_of(model, images);
  const Token placeholder = model.tokenizer.find(model.tower->placeholder).value();
  require_placeholders(*model.tower, std::ranges::count(prompt, placeholder), images.size());
  std::vector<Token> tokens;
  auto layout = layouts.begin();
  for (const Token token : prompt) {
    if (token == placeholder) {
      std::ranges::copy(model.tokenizer.encode((layout++)->text), std::back_inserter(tokens));
    } else {
      tokens.push_back(token);
    }
  }
  return with_rows(model, tokens, layouts, context);
}

}  // namespace lanner
