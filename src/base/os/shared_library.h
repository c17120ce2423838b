#pragma once

#include <string>
#include <vector>

namespace lanner {

// A library that is loaded on demand, and never unloaded.
class SharedLibrary {
 public:
  enum class Symbols : bool { Private, Global };  // Global lets its plug-ins see them

  // Throws an Error with the loader's reason.
  explicit SharedLibrary(std::string name, Symbols symbols = Symbols::Private);

  // Throws if the library lacks it.
  void* address_of(const char* symbol) const;

  template <class Function>
  Function* function(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  std::string name_;
  void* handle_;
};

// What this system calls them. The first of Vulkan's that loads will do.
std::vector<std::string> vulkan_library_names();
std::string nvidia_driver_library_name();

// The library's function of this name, with the type that its header declares.
#define LANNER_FUNCTION_IN(library, name) (library).function<decltype(name)>(#name)

}  // namespace lanner
