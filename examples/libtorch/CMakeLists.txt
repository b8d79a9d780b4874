# cmake -S . -B build -DCMAKE_PREFIX_PATH="$(python -c 'import torch; print(torch.__path__[0])')"
cmake_minimum_required(VERSION 3.18)
project(run_model LANGUAGES CXX)

# Not find_package(Torch): with a CUDA build of torch it demands a CUDA toolkit, which a program
# that only runs models does not need. libtorch brings in its CUDA half by itself.
find_path(TORCH_INCLUDE torch/script.h REQUIRED)
foreach(name torch torch_cpu c10)
  find_library(LIBRARY_${name} ${name} REQUIRED)
  list(APPEND TORCH_LIBRARIES ${LIBRARY_${name}})
endforeach()

add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_include_directories(run_model SYSTEM PRIVATE ${TORCH_INCLUDE}
                           ${TORCH_INCLUDE}/torch/csrc/api/include)
# The program names no symbol of libtorch itself, so the linker would drop it.
target_link_options(run_model PRIVATE LINKER:--no-as-needed)
target_link_libraries(run_model PRIVATE ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})
