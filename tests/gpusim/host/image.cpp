#include "image.hpp"

#include <elf.h>

#include <cstring>

#include "properties.hpp"

namespace gpusim {
namespace {

constexpr std::string_view kMark = "SIM", kEnd{"\0gpusim\0", 8};
constexpr size_t kMarkAt = EI_PAD, kOffsetAt = kMarkAt + kMark.size();

unsigned architecture_of(const Elf64_Ehdr& header) {
  return (header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags) & 0xff;
}

}  // namespace

std::string attach_source(std::string cubin, const std::string& source) {
  const uint32_t offset = cubin.size();
  kMark.copy(&cubin[kMarkAt], kMark.size());
  std::memcpy(&cubin[kOffsetAt], &offset, sizeof offset);
  return cubin.append(source).append(kEnd);
}

std::string_view checked_image(const void* start) {
  require(start);
  const char* bytes = static_cast<const char*>(start);
  if (std::strncmp(bytes, ELFMAG, SELFMAG)) {
    if (std::strstr(bytes, ".target sm_")) refuse_unmodelled("loading PTX");
    throw Refusal{CUDA_ERROR_INVALID_IMAGE};
  }
  Elf64_Ehdr header;
  std::memcpy(&header, bytes, sizeof header);
  require(header.e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE);
  require(architecture_of(header) == kArchitecture, CUDA_ERROR_NO_BINARY_FOR_GPU);
  if (std::string_view(bytes + kMarkAt, kMark.size()) != kMark) {
    refuse_unmodelled("a cubin that was compiled outside the simulator");
  }
  uint32_t offset;
  std::memcpy(&offset, bytes + kOffsetAt, sizeof offset);
  const std::string_view image(bytes, offset + std::strlen(bytes + offset) + kEnd.size());
  require(image.ends_with(kEnd), CUDA_ERROR_INVALID_IMAGE);
  return image;
}

}  // namespace gpusim
