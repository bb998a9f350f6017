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

/// Gives Python an enumerator's name. There is no way back, since a caster could not say why a name is wrong.
template <class Enum>
struct NameCaster {
  static constexpr auto Name = nb::detail::const_name("str");

  static nb::handle from_cpp(Enum value, nb::rv_policy /*policy*/, nb::detail::cleanup_list* /*cleanup*/) noexcept {
    auto const name = toString(value);
    return PyUnicode_FromStringAndSize(name.data(), static_cast<Py_ssize_t>(name.size()));
  }
};

}  // namespace kvferry::python

namespace nanobind::detail {

template <>
struct type_caster<kvferry::ErrorCode> : kvferry::python::NameCaster<kvferry::ErrorCode> {};
template <>
struct type_caster<kvferry::Link> : kvferry::python::NameCaster<kvferry::Link> {};
template <>
struct type_caster<kvferry::Path> : kvferry::python::NameCaster<kvferry::Path> {};
template <>
struct type_caster<kvferry::Retention> : kvferry::python::NameCaster<kvferry::Retention> {};
template <>
struct type_caster<kvferry::Stage> : kvferry::python::NameCaster<kvferry::Stage> {};
template <>
struct type_caster<kvferry::TransferKind> : kvferry::python::NameCaster<kvferry::TransferKind> {};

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
