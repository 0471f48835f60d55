// Simulated cubins: real ones that carry their source. kernels/cubin.py gives the layout.
#pragma once

#include <string>
#include <string_view>

namespace gpusim {

std::string attach_source(std::string cubin, const std::string& source);

// All the bytes of the image at `start`. Refuses one that the simulated device could not run.
std::string_view checked_image(const void* start);

}  // namespace gpusim
