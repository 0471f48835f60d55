// Wraps the real NVRTC, so that each cubin carries its source. Other calls go straight through.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdlib>
#include <vector>

#include "core.hpp"
#include "image.hpp"

extern "C" void* gpusim_real_nvrtc(const char* name) {
  static void* const library = [] {
    // NVRTC asks for this one by name alone, and the wheel's folder is on no search path.
    dlopen(gpusim::kRealNvrtcBuiltins, RTLD_NOW);
    return dlopen(gpusim::kRealNvrtc, RTLD_NOW | RTLD_LOCAL);
  }();
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) {
    gpusim::report(std::string("cannot load ") + name + " from " + gpusim::kRealNvrtc);
    std::abort();
  }
  return function;
}

#define REAL(name) reinterpret_cast<decltype(&name)>(gpusim_real_nvrtc(#name))

namespace gpusim {
namespace {

struct Program {
  std::string source, image;
};

auto& programs = immortal<std::map<nvrtcProgram, Program>>();

// The #define and #undef lines that have the effect of the options.
std::string macro_lines(const std::vector<const char*>& options) {
  std::string lines = "#define __CUDACC_RTC__ 1\n";
  for (size_t i = 0; i < options.size(); ++i) {
    const std::string_view option = options[i];
    for (std::string_view flag : {"-D", "--define-macro", "-U", "--undefine-macro"}) {
      if (!option.starts_with(flag)) continue;
      std::string macro(option.substr(flag.size()));
      if (macro.empty() && i + 1 < options.size()) macro = options[++i];
      macro.erase(0, macro.find_first_not_of("= "));
      if (flag == "-U" || flag == "--undefine-macro") {
        lines += "#undef " + macro + "\n";
      } else if (const size_t equals = macro.find('='); equals != macro.npos) {
        lines += "#define " + macro.replace(equals, 1, " ") + "\n";
      } else {
        lines += "#define " + macro + " 1\n";
      }
    }
  }
  return lines + "#line 1\n";
}

// Empty if the program has no cubin, as when it was compiled for a virtual architecture.
std::string real_cubin(nvrtcProgram program) {
  size_t bytes = 0;
  REAL(nvrtcGetCUBINSize)(program, &bytes);
  std::string cubin(bytes, '\0');
  if (bytes) REAL(nvrtcGetCUBIN)(program, cubin.data());
  return cubin;
}

std::string image_of(nvrtcProgram program) {
  const std::lock_guard held(big_lock);
  const auto found = programs.find(program);
  return found == programs.end() ? "" : found->second.image;
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int header_count, const char* const* headers,
                               const char* const* header_names) {
  const nvrtcResult result =
      REAL(nvrtcCreateProgram)(program, source, name, header_count, headers, header_names);
  const std::lock_guard held(big_lock);
  if (result == NVRTC_SUCCESS) programs[*program] = {source, ""};
  return result;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  if (program) {
    const std::lock_guard held(big_lock);
    programs.erase(*program);
  }
  return REAL(nvrtcDestroyProgram)(program);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
  std::vector<const char*> options(given, given + count);
  const std::string macros = macro_lines(options);
  bool uses_cache = true;
  for (std::string_view option : options) uses_cache &= !option.ends_with("-no-cache");
  if (uses_cache) {
    // NVRTC's cache lives behind undocumented driver calls. Keep only its side effect.
    cuInit(0);
    options.push_back("--no-cache");
  }
  const nvrtcResult result = REAL(nvrtcCompileProgram)(program, options.size(), options.data());
  const std::string cubin = result == NVRTC_SUCCESS ? real_cubin(program) : "";
  const std::lock_guard held(big_lock);
  ++counters.nvrtc_compiles;
  if (!cubin.empty()) {
    programs[program].image = attach_source(cubin, macros + programs[program].source);
  }
  return result;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  const std::string image = image_of(program);
  if (image.empty() || !bytes) return REAL(nvrtcGetCUBINSize)(program, bytes);
  *bytes = image.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  const std::string image = image_of(program);
  if (image.empty() || !cubin) return REAL(nvrtcGetCUBIN)(program, cubin);
  image.copy(cubin, image.size());
  return NVRTC_SUCCESS;
}
