#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "kvferry/error.hpp"
#include "kvferry/memory.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/spec.hpp"
#include "kvferry/status.hpp"
#include "kvferry/topology.hpp"
#include "kvferry/units.hpp"

namespace nb = nanobind;

namespace kvferry::python {

void bindSpec(nb::module_& module);
void bindLayout(nb::module_& module);
void bindCache(nb::module_& module);
void bindOutcome(nb::module_& module);
void bindTransceiver(nb::module_& module);
void bindClient(nb::module_& module);

/// An instance of the class in kvferry.errors that has the error's code.
nb::object toException(Error const& error);

}  // namespace kvferry::python

namespace nanobind::detail {

/// Python gets the name of an enumerator that has a toString(). There is no way back, since a caster could not say why
/// a name is wrong.
template <class Enum>
  requires requires(Enum value) { toString(value); }
struct type_caster<Enum, enable_if_t<std::is_enum_v<Enum>>> {
  static constexpr auto Name = const_name("str");

  static handle from_cpp(Enum value, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    auto const name = toString(value);
    return PyUnicode_FromStringAndSize(name.data(), static_cast<Py_ssize_t>(name.size()));
  }
};

/// Python gets seconds.
template <>
struct type_caster<kvferry::Duration> {
  static constexpr auto Name = const_name("float");

  static handle from_cpp(kvferry::Duration value, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return PyFloat_FromDouble(std::chrono::duration<double>(value).count());
  }
};

template <>
struct type_caster<kvferry::Range> {
  static constexpr auto Name = const_name("range");

  static handle from_cpp(kvferry::Range value, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return PyObject_CallFunction(reinterpret_cast<PyObject*>(&PyRange_Type), "II", value.begin, value.end);
  }
};

}  // namespace nanobind::detail
