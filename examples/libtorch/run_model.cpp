// Runs a TorchScript model that uses torch_reduce, with no Python.
//
//   run_model LIBRARY MODEL INPUT OUTPUT [cpu|cuda]
//
// LIBRARY is torch_reduce.library_path(). INPUT is a tensor from torch.save(), and OUTPUT is for
// torch.load().
#include <dlfcn.h>
#include <torch/script.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

namespace {

torch::Tensor read_tensor(const char* path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTensor();
}

void write_value(const char* path, const torch::IValue& value) {
  const std::vector<char> bytes = torch::jit::pickle_save(value);
  std::ofstream file(path, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size())).flush();
  TORCH_CHECK(file, "cannot write ", path);
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 5 || argc == 6, "usage: run_model LIBRARY MODEL INPUT OUTPUT [cpu|cuda]");
  // Loading the library registers the operators, which must happen before the model loads.
  TORCH_CHECK(dlopen(argv[1], RTLD_NOW) != nullptr, dlerror());
  const torch::Device device(argc == 6 ? argv[5] : "cpu");
  torch::jit::Module model = torch::jit::load(argv[2], device);
  write_value(argv[4], model.forward({read_tensor(argv[3]).to(device)}));
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
