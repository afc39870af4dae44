// Records modules without calling them: single layers, and containers to any depth.
#pragma once

#include "core/cpython.h"  // before any system header

#include "engine/ops_cpu.h"

namespace ts3d {
namespace {

// Mirrored in engine/recorder.py.
enum class LayerKind {
  kNorm,
  kTorchNorm,
  kHolder,
  kRelu,
  kIdentity,
  kConv3d,
  kLinear,
  kGelu,
  kMatrixConv,
  kSequence,
  kResidual,
  kResidualParts,
  kOther
};

// Whether no hook, and no `forward` of its own, would notice that a layer is not called.
bool may_skip(PyObject* own) {
  if (checked(PyDict_Contains(own, TS3D_NAME("forward")))) return false;
  for (PyObject* name : {TS3D_NAME("_forward_hooks"), TS3D_NAME("_forward_pre_hooks"),
                         TS3D_NAME("_backward_hooks"), TS3D_NAME("_backward_pre_hooks")}) {
    PyObject* hooks = PyDict_GetItemWithError(own, name);
    if (!hooks || PyDict_Size(hooks)) return checked(false);
  }
  return true;
}

bool has_global_hooks() {
  for (Py_ssize_t i = PyTuple_Size(given.global_hooks); i-- > 0;) {
    if (PyDict_Size(PyTuple_GetItem(given.global_hooks, i))) return checked(true);
  }
  return false;
}

Owned attributes_of(PyObject* layer) { return attribute(layer, TS3D_NAME("__dict__")); }

PyObject* only_value(PyObject* dict) {
  Py_ssize_t position = 0;
  PyObject* value;
  refuse_unless(checked(PyDict_Size(dict)) == 1 && PyDict_Next(dict, &position, nullptr, &value));
  return value;
}

// `kinds` is a dict from classes to a LayerKind.
LayerKind kind_of(PyObject* layer, PyObject* kinds) {
  PyObject* kind = checked(PyDict_GetItemWithError(kinds, type_of(layer)));
  return kind ? LayerKind(integer(kind)) : LayerKind::kOther;
}

// The result of a layer that keeps its input's voxels, or null if it must be called after all.
// `own` is its attributes, and `is_spare` says that nothing else refers to `feats`.
Owned record_layer(Op& op, LayerKind kind, PyObject* own, PyObject* feats, PyObject* sites,
                   bool is_spare) try {
  switch (kind) {
    case LayerKind::kNorm:
    case LayerKind::kTorchNorm:
      return op.norm_module(feats, own, sites, kind == LayerKind::kTorchNorm, is_spare);
    case LayerKind::kHolder: {
      PyObject* held = only_value(item(own, TS3D_NAME("_modules")));
      const Owned inner = attributes_of(held);
      refuse_unless(may_skip(inner.get()));
      return record_layer(op, kind_of(held, given.held_kinds), inner.get(), feats, sites, is_spare);
    }
    case LayerKind::kRelu:
      return op.rectify(feats, is_spare || is_true(item(own, TS3D_NAME("inplace"))));
    case LayerKind::kIdentity:
      return Owned(Py_NewRef(feats));
    case LayerKind::kConv3d: {
      PyObject* settings = item(own, TS3D_NAME("_settings"));
      const auto setting = [&](PyObject* name) { return attribute(settings, name); };
      if (!is_true(setting(TS3D_NAME("keeps_voxels")).get())) return nullptr;
      PyObject* parameters = item(own, TS3D_NAME("_parameters"));
      const Owned kernel_map =
          owned(PyTuple_Pack(5, sites, sites, setting(TS3D_NAME("window")).get(),
                             setting(TS3D_NAME("transposed")).get(), Py_None));
      return op.convolution(feats, item(parameters, TS3D_NAME("weight")),
                            item(parameters, TS3D_NAME("bias")), kernel_map.get(),
                            WeightLayout::kTorch, integer(setting(TS3D_NAME("groups")).get()),
                            is_spare, false);
    }
    case LayerKind::kLinear: {
      PyObject* parameters = item(own, TS3D_NAME("_parameters"));
      return op.product(feats, item(parameters, TS3D_NAME("weight")),
                        item(parameters, TS3D_NAME("bias")), sites, WeightLayout::kChannelsLast,
                        is_spare);
    }
    case LayerKind::kGelu:
      if (PyUnicode_Compare(item(own, TS3D_NAME("approximate")), TS3D_NAME("none"))) return nullptr;
      return op.activation(feats, Activation::kGelu, 1, is_spare);
    default:
      return nullptr;
  }
} catch (const Refusal&) {
  return nullptr;
}

// Goes through a container. `interface` has the fields of `Interface` in engine/recorder.py.
class Walk {
 public:
  Walk(PyObject* recorder, PyObject* interface)
      : recorder_(recorder), interface_(interface), op_(recorder) {}

  Owned run(PyObject* container, LayerKind kind, PyObject* x) {
    Flow flow = opened(Owned(Py_NewRef(x)), false);
    if (kind == LayerKind::kResidualParts) {
      add_branches(container, flow, true);
    } else {
      enter(attributes_of(container).get(), kind, flow);
    }
    return Owned(Py_NewRef(whole(flow)));
  }

 private:
  enum Field { kKinds, kSplit, kJoin, kApply, kAdd };

  // What goes from layer to layer. `x` is null once the features have moved on without it, and
  // `feats` is null if it is no sparse tensor.
  struct Flow {
    Owned x, feats, level, sites;
    bool is_spare = false;  // nothing else refers to the features

    Flow shared() {
      const auto share = [](const Owned& object) { return Owned(Py_XNewRef(object.get())); };
      is_spare = false;
      return {share(x), share(feats), share(level), share(sites)};
    }

    void move_on(Owned result) {
      x.reset();
      is_spare |= result != feats;
      feats = std::move(result);
    }
  };

  template <typename... Objects>
  Owned call(Field field, Objects... arguments) const {
    return owned(PyObject_CallFunctionObjArgs(checked(PyTuple_GetItem(interface_, field)),
                                              arguments..., nullptr));
  }

  PyObject* kinds() const { return checked(PyTuple_GetItem(interface_, kKinds)); }

  Flow opened(Owned x, bool is_spare) {
    op_.forget_modes();
    is_hooked_ = has_global_hooks();
    const Owned parts = call(kSplit, x.get());
    if (parts.get() == Py_None) return {std::move(x)};
    const auto part = [&](int i) {
      return Owned(Py_NewRef(checked(PyTuple_GetItem(parts.get(), i))));
    };
    return {std::move(x), part(0), part(1), part(2), is_spare};
  }

  PyObject* whole(Flow& flow) const {
    if (!flow.x) flow.x = call(kJoin, flow.feats.get(), flow.level.get());
    return flow.x.get();
  }

  void enter(PyObject* own, LayerKind kind, Flow& flow) {
    if (Py_EnterRecursiveCall(" in a container")) throw PythonError();
    const struct Leave {
      ~Leave() { Py_LeaveRecursiveCall(); }
    } leave;
    const Owned layers = owned(PyObject_GetItem(own, TS3D_NAME("_modules")));
    if (kind == LayerKind::kResidual) return add_branches(layers.get(), flow, false);
    in_turn(owned(PyMapping_Values(layers.get())).get(), flow);
  }

  void in_turn(PyObject* list, Flow& flow) {
    for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) step(PyList_GetItem(list, i), flow);
  }

  void step(PyObject* layer, Flow& flow) {
    if (PyList_CheckExact(layer)) return in_turn(layer, flow);
    const LayerKind kind = kind_of(layer, kinds());
    if (flow.feats && !is_hooked_ && kind != LayerKind::kOther) {
      const Owned own = attributes_of(layer);
      if (may_skip(own.get())) {
        if (kind >= LayerKind::kSequence) return enter(own.get(), kind, flow);
        PyObject *feats = flow.feats.get(), *sites = flow.sites.get();
        Owned out = kind == LayerKind::kMatrixConv
                        ? record_matrix_conv(layer, flow)
                        : record_layer(op_, kind, own.get(), feats, sites, flow.is_spare);
        if (out) return flow.move_on(std::move(out));
      }
    }
    const Owned x(Py_NewRef(whole(flow)));
    flow = {};  // its level may hold earlier features
    ++called_layers_;
    const Owned result = call(kApply, layer, x.get(), recorder_);
    flow = opened(Owned(Py_NewRef(checked(PyTuple_GetItem(result.get(), 0)))),
                  is_true(checked(PyTuple_GetItem(result.get(), 1))));
  }

  Owned record_matrix_conv(PyObject* layer, const Flow& flow) try {
    const Owned operands = owned(
        PyObject_CallMethodObjArgs(layer, TS3D_NAME("_operands_on"), flow.level.get(), nullptr));
    if (operands.get() == Py_None) return nullptr;
    const auto operand = [&](int i) { return checked(PyTuple_GetItem(operands.get(), i)); };
    return op_.matrix_convolution(flow.feats.get(), operand(0), operand(1), flow.is_spare,
                                  is_true(operand(2)));
  } catch (const Refusal&) {
    return nullptr;
  }

  void add_branches(PyObject* layers, Flow& flow, bool in_place) {
    const auto child = [&](PyObject* name) { return owned(PyObject_GetItem(layers, name)); };
    // The shortcut comes first, so that the sum joins the body's last kernel.
    Flow shortcut = flow.shared();
    step_beside(child(TS3D_NAME("shortcut")).get(), shortcut, flow);
    step_beside(child(TS3D_NAME("body")).get(), flow, shortcut);
    if (Owned sum = recorded_sum(flow, shortcut, in_place)) {
      flow.move_on(std::move(sum));
    } else {
      flow = opened(call(kAdd, whole(flow), whole(shortcut)), false);
    }
    shortcut = {};
    step(child(TS3D_NAME("relu")).get(), flow);
  }

  // A layer that is called may give the other branch's tensor new features.
  void step_beside(PyObject* layer, Flow& flow, Flow& other) {
    const int64_t before = called_layers_;
    step(layer, flow);
    if (called_layers_ != before && other.x) other = opened(std::move(other.x), false);
  }

  Owned recorded_sum(const Flow& body, const Flow& shortcut, bool in_place) try {
    if (!body.feats || body.level != shortcut.level) return nullptr;
    return op_.sum(body.feats.get(), shortcut.feats.get(), in_place);
  } catch (const Refusal&) {
    return nullptr;
  }

  PyObject *recorder_, *interface_;
  Op op_;
  bool is_hooked_ = false;
  int64_t called_layers_ = 0;
};

// add_layer(layer, feats, sites, kinds, is_spare)
Owned add_layer(PyObject* recorder, PyObject* const* args) {
  const Owned own = attributes_of(args[0]);
  refuse_unless(may_skip(own.get()) && !has_global_hooks());
  Op op(recorder);
  Owned out =
      record_layer(op, kind_of(args[0], args[3]), own.get(), args[1], args[2], is_true(args[4]));
  refuse_unless(bool(out));
  return out;
}

// add_container(container, kind, x, interface) returns its result, and calls what it must.
Owned add_container(PyObject* recorder, PyObject* const* args) {
  return Walk(recorder, args[3]).run(args[0], LayerKind(integer(args[1])), args[2]);
}

}  // namespace
}  // namespace ts3d
