// The programs that the host side starts: a device process for each context, and the compiler.
#pragma once

#include <sys/types.h>

#include <string_view>

#include "core.hpp"

namespace gpusim {

class DeviceProcess {
 public:
  void start(int arena_fd);
  void stop();
  // Lets go of the process without ending it, in a forked child.
  void disown();
  // Throws a Fault if the process reports one, or has died.
  Reply ask(Request request, std::string_view payload = {});

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
};

void run_module_builder(const std::string& cubin_path, const std::string& stem);

}  // namespace gpusim
