// Helpers for calling Python objects from the bindings. Every function here needs the GIL.
//
// The module does not link against torch, so it reads and allocates tensors through torch's Python
// API. Small batches are bound by that host time, so these helpers use interned names and
// vectorcall, which take a fraction of the time of pybind11's generic `attr` and `operator()`.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace survext::binding {

namespace py = pybind11;

// Any Python object. `Annotation::name` is its type in signatures and in _core.pyi.
template <class Annotation>
class Annotated : public py::object {
 public:
  using py::object::object;
  Annotated() = default;
  Annotated(py::object object) : py::object(std::move(object)) {}
  static bool check_(py::handle) { return true; }
};

#define SURVEXT_PYTHON_TYPE(Alias, python_name)                       \
  struct Alias##Annotation {                                          \
    static constexpr auto name = py::detail::const_name(python_name); \
  };                                                                  \
  using Alias = Annotated<Alias##Annotation>

// A Python object that is created on first use and never released. Without a GIL, threads that race
// may each create it, so `create` must return a new reference to an equivalent object every time.
class LazyObject {
 public:
  template <class Create>
  PyObject* get(const Create& create) const {
    PyObject* object = object_.load(std::memory_order_acquire);
    if (object != nullptr) return object;
    object = create();
    if (object == nullptr) throw py::error_already_set();
    object_.store(object, std::memory_order_release);
    return object;
  }

 private:
  mutable std::atomic<PyObject*> object_{nullptr};
};

// The name of an attribute, interned on first use. Instances must have static storage duration.
class Name {
 public:
  constexpr explicit Name(const char* text) : text_(text) {}

  const char* text() const { return text_; }

  PyObject* get_interned() const {
    return interned_.get([&] { return PyUnicode_InternFromString(text_); });
  }

 private:
  const char* text_;
  LazyObject interned_;
};

// Takes ownership of the result of a CPython call, or throws the exception that the call raised.
inline py::object steal_or_throw(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object get_attribute(py::handle object, const Name& name) {
  return steal_or_throw(PyObject_GetAttr(object.ptr(), name.get_interned()));
}

inline py::object call_function(py::handle function, py::handle argument) {
  return steal_or_throw(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

inline int64_t to_int64(py::handle integer) {
  const int64_t value = PyLong_AsLongLong(integer.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

inline void* to_pointer(py::handle address) {
  void* const pointer = PyLong_AsVoidPtr(address.ptr());
  if (pointer == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return pointer;
}

// Throws `Error`, with `pattern` formatted as by Python's str.format.
template <class Error = py::value_error, class... Values>
[[noreturn]] void throw_error(const char* pattern, const Values&... values) {
  throw Error(py::str(pattern).format(values...).template cast<std::string>());
}

}  // namespace survext::binding

namespace pybind11::detail {

template <class Annotation>
struct handle_type_name<survext::binding::Annotated<Annotation>> {
  static constexpr auto name = Annotation::name;
};

}  // namespace pybind11::detail
