# The module tests.cuda_emulator._cuda_emulator: the CUDA backend compiled for the host, and the CPU
# backend for this processor, both under AddressSanitizer and UBSan.
pybind11_add_module(_cuda_emulator NO_EXTRAS ${bindings_sources} ${cuda_sources} runtime.cpp)
add_library(sanitized OBJECT ${cpu_sources})
target_compile_definitions(sanitized PRIVATE SURVEXT_TARGET=baseline SURVEXT_SANITIZED)
target_link_libraries(_cuda_emulator PRIVATE sanitized)
set_target_properties(_cuda_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(_cuda_emulator PRIVATE include)
target_compile_definitions(_cuda_emulator PRIVATE SURVEXT_MODULE=_cuda_emulator SURVEXT_TARGET=cuda
                           SURVEXT_WITH_BASELINE SURVEXT_WITH_CUDA SURVEXT_SANITIZED
                           SURVEXT_CUDA_VERSION="emulator" SURVEXT_CUDA_ARCHITECTURES="")
target_compile_options(_cuda_emulator PRIVATE -O1 -g1)

# UBSan also checks alignment, on which a GPU faults. ASan cannot follow the fibers' stacks.
set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(sanitized PRIVATE ${sanitize} -O1 -g1 -march=native -Wno-psabi)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX
                            COMPILE_OPTIONS "${sanitize};--param=asan-stack=0;-Wno-unknown-pragmas")
target_link_options(_cuda_emulator PRIVATE ${sanitize})
