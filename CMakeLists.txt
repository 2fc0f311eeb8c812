cmake_minimum_required(VERSION 3.24)
project(survext LANGUAGES CXX)

# build_support/cuda.py selects the values of these two, and the CUDA compiler.
option(SURVEXT_CUDA "Build the CUDA kernels")
set(SURVEXT_CUDA_ARCHITECTURES 90 CACHE STRING "The value of CUDA_ARCHITECTURES")
set(SURVEXT_CPU_TARGETS "" CACHE STRING "native (the default), all, or some of baseline;avx2;avx512")
option(SURVEXT_CUDA_TUNING "Also build the CUDA kernels for each candidate of tuning.cuh")
option(SURVEXT_STRICT "Make warnings and register spills errors")
option(SURVEXT_EMULATOR "Build the tests' host emulation of the CUDA backend, and nothing else")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # Otherwise pybind11 runs compiler checks for it.
find_package(pybind11 3 CONFIG REQUIRED)
include_directories(csrc)
link_libraries(${CMAKE_DL_LIBS})  # backends/cpu/openmp.h
# Scratch memory is reused under several types.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-strict-aliasing>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SURVEXT_STRICT})

# Registers whichever of bindings.cpp, cpu.cpp and cuda.cu the directory has.
macro(add_operator directory)
  foreach(name IN ITEMS bindings.cpp cpu.cpp cuda.cu)
    file(GLOB source CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/${directory}/${name})
    cmake_path(GET name STEM kind)
    list(APPEND ${kind}_sources ${source})
  endforeach()
endmacro()

file(GLOB bindings_sources CONFIGURE_DEPENDS csrc/module.cpp csrc/binding/*.cpp)
add_operator(risk_sets)
add_operator(ops/cox)
add_operator(ops/cox/vector)
add_operator(ops/cox/square)
add_operator(ops/cox/grid)
add_operator(ops/cox/baseline)
add_operator(ops/cox/cause_table)
add_operator(ops/cox/fine_gray)
add_operator(ops/likelihood)
add_operator(ops/likelihood/curves)
add_operator(ops/weibull)
add_operator(ops/time_ranks)
add_operator(ops/risk_set_products)
add_operator(ops/concordance)
add_operator(ops/concordance/grid)
add_operator(ops/roc)

# pybind11 costs ten seconds in each translation unit, so all the bindings form one. Names in their
# anonymous namespaces must therefore differ between files.
list(TRANSFORM bindings_sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
list(JOIN includes "" includes)
set(bindings_sources ${PROJECT_BINARY_DIR}/bindings.cpp)
file(CONFIGURE OUTPUT ${bindings_sources} CONTENT "${includes}" @ONLY)

if(SURVEXT_EMULATOR)
  add_subdirectory(tests/cuda_emulator)
  return()
endif()

pybind11_add_module(_core NO_EXTRAS ${bindings_sources})
target_compile_options(_core PRIVATE -O2)

include(cmake/cpu_targets.cmake)
# The baseline links first, because the linker keeps the first copy of a standard-library function.
foreach(target IN LISTS cpu_targets)
  add_library(${target} OBJECT ${cpu_sources})
  target_compile_definitions(${target} PRIVATE SURVEXT_TARGET=${target})
  target_compile_options(${target} PRIVATE -fno-math-errno -Wno-psabi ${${target}_flags})
  target_link_libraries(_core PRIVATE ${target})
  string(TOUPPER ${target} macro_suffix)
  target_compile_definitions(_core PRIVATE SURVEXT_WITH_${macro_suffix})
endforeach()

if(SURVEXT_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${SURVEXT_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  add_library(cuda_backend OBJECT ${cuda_sources})
  target_compile_definitions(cuda_backend PRIVATE SURVEXT_TARGET=cuda)
  target_compile_options(cuda_backend PRIVATE --threads=0
                         $<$<BOOL:${SURVEXT_STRICT}>:-Xptxas=--warn-on-spills,--warning-as-error>)
  if(SURVEXT_CUDA_TUNING)
    foreach(index RANGE 1 3)
      add_library(cuda_${index} OBJECT ${cuda_sources})
      target_compile_definitions(cuda_${index} PRIVATE SURVEXT_TARGET=cuda_${index}
                                                       SURVEXT_CUDA_CANDIDATE=${index})
      target_link_libraries(_core PRIVATE cuda_${index})
    endforeach()
    target_compile_definitions(_core PRIVATE SURVEXT_WITH_CUDA_TUNING)
  endif()
  target_link_libraries(_core PRIVATE cuda_backend)
  # A static runtime lets the module import on a machine without a driver.
  set_target_properties(_core PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  list(JOIN SURVEXT_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_core PRIVATE SURVEXT_WITH_CUDA
                                           SURVEXT_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
                                           SURVEXT_CUDA_ARCHITECTURES="${architectures}")
endif()
