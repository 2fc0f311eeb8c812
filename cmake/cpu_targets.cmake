# Sets `cpu_targets` to the instruction sets that SURVEXT_CPU_TARGETS selects, the baseline first,
# and `<target>_flags` to the compiler flags of each.

set(cpu_targets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND cpu_targets avx2 avx512)
endif()
set(avx2_flags -mavx2 -mfma -mf16c -mbmi2 -mlzcnt)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)

if(SURVEXT_CPU_TARGETS MATCHES "^(native)?$")
  # The result still runs on every processor: one with AVX-512 can use the AVX2 kernels.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE native_macros ERROR_QUIET)
  if(NOT native_macros MATCHES "__AVX512VL__")
    list(REMOVE_ITEM cpu_targets avx512)
  endif()
  # With AVX2 here, the baseline runs only if the build is copied to an older processor, so it is
  # compiled for a short build instead of for speed.
  if(native_macros MATCHES "__AVX2__")
    set(baseline_flags -O1)
  endif()
elseif(NOT SURVEXT_CPU_TARGETS STREQUAL "all")
  foreach(target IN LISTS SURVEXT_CPU_TARGETS)
    if(NOT target IN_LIST cpu_targets)
      message(FATAL_ERROR
              "SURVEXT_CPU_TARGETS must be native, all, or some of ${cpu_targets}; got ${target}")
    endif()
  endforeach()
  list(JOIN SURVEXT_CPU_TARGETS "|" pattern)
  list(FILTER cpu_targets INCLUDE REGEX "^(${pattern})$")
endif()
