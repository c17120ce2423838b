#pragma once

#include <string_view>

#include "media/image.h"

namespace lanner {

// How a camera was held, from 1 (upright) to 8. EXIF data that is damaged or does not say gives 1.
int exif_orientation(std::string_view exif);

ImageSize upright_size(ImageSize stored, int orientation);
Image turn_upright(Image stored, int orientation);

}  // namespace lanner
