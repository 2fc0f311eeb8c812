// Runs tasks on the threads of torch's own OpenMP runtime.
//
// A second runtime in the process would have its own pool of spinning threads, and can abort. The
// module therefore links against none, and finds torch's at run time. It calls the entry points
// that GCC emits for `#pragma omp parallel`, which the GNU, LLVM and Intel runtimes all export.
#pragma once

#include <dlfcn.h>

namespace survext::SURVEXT_TARGET {

// Returns the definition of `name` that torch's CPU library uses, or null if there is none.
template <class Function>
Function* find_torch_symbol(const char* name) {
#ifdef __APPLE__
  constexpr const char* kTorchLibrary = "@rpath/libtorch_cpu.dylib";
#else
  constexpr const char* kTorchLibrary = "libtorch_cpu.so";
  // An ELF library binds to a global symbol before one of its own dependencies.
  if (void* const symbol = dlsym(RTLD_DEFAULT, name)) return reinterpret_cast<Function*>(symbol);
#endif
  void* const library = dlopen(kTorchLibrary, RTLD_LAZY | RTLD_NOLOAD);
  return library ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
}

// Calls `task(argument, index)` for each index in [0, task_count). Thread `index % thread_count`
// runs it, so that consecutive passes over the same data find it in that thread's cache. If torch
// has no OpenMP runtime, the calling thread runs every task.
inline void run_openmp_tasks(int task_count, int thread_count, void (*task)(const void*, int),
                             const void* argument) {
  static const auto start_region =
      find_torch_symbol<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
  static const auto get_thread_index = find_torch_symbol<int()>("omp_get_thread_num");
  static const auto get_team_size = find_torch_symbol<int()>("omp_get_num_threads");

  auto run_tasks = [=](int first, int stride) {
    for (int index = first; index < task_count; index += stride) task(argument, index);
  };
  if (!start_region || !get_thread_index || !get_team_size) return run_tasks(0, 1);
  // The team can be smaller than `thread_count`, for example inside another parallel region.
  const auto run_thread = [](void* shared) {
    (*static_cast<decltype(run_tasks)*>(shared))(get_thread_index(), get_team_size());
  };
  start_region(run_thread, &run_tasks, thread_count, /*flags=*/0);
}

}  // namespace survext::SURVEXT_TARGET
