#pragma once

#include "media/image.h"

namespace lanner {

// The numbers are Pillow's, which a processor's config gives as `resample`.
enum class Resampling { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

// Antialiased, with the same bytes as Pillow's Image.resize. Both sizes must be positive.
Image resize(const Image& image, ImageSize size, Resampling resampling);

}  // namespace lanner
