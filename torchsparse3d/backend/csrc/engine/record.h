// A program while it is being recorded, with the Python objects that it stands for.
//
// The executor keeps only the results and voxel sets that something else still refers to.
// Nothing here runs Python code or lets go of the GIL, except `finish`.
#pragma once

#include "core/cpython.h"  // before any system header

#include <algorithm>
#include <unordered_map>

#include "core/tensors.h"
#include "engine/capsule.h"

namespace ts3d::engine {

// What must stay the same throughout a program.
struct Modes {
  int device;  // -1 for the CPU
  bool with_grad, in_inference;
  void* stream;

  bool operator==(const Modes& other) const {
    return device == other.device && with_grad == other.with_grad &&
           in_inference == other.in_inference && stream == other.stream;
  }
};

// A geometry.Sites whose voxels exist.
struct SitesFacts {
  Owned coords, count, words;  // `words` is None if they have no index yet
  bool is_sorted;
  Ints shape;
  int64_t rows, batch_size;
};

class WeakObject {
 public:
  explicit WeakObject(PyObject* object)
      : address_(object), reference_(owned(PyWeakref_NewRef(object, nullptr))) {}

  Owned get() const {
    return owned(PyObject_CallNoArgs(reference_.get()));
  }  // None once it is gone
  bool is(PyObject* object) const { return address_ == object && get().get() == object; }

 private:
  PyObject* address_;
  Owned reference_;
};

class Record {
 public:
  const Modes modes;
  int convolutions = 0;

  explicit Record(const Modes& modes) : modes(modes), program_(std::make_unique<Program>()) {}

  int add_slot(PyObject* tensor = Py_None) {
    slots_.emplace_back(Py_NewRef(tensor));
    return int(slots_.size()) - 1;
  }

  // `edits` is how often they have been changed in place so far.
  int input_slot(PyObject* feats, int64_t edits) {
    const auto [entry, is_new] = inputs_.try_emplace(feats, int(slots_.size()));
    edits_.emplace_back(entry->second, edits);
    return is_new ? add_slot(feats) : entry->second;
  }

  // The rows in use of a captured graph, which the backward pass needs too.
  int count_slot(PyObject* count) {
    if (count != Py_None) counts_.push_back(int(slots_.size()));
    return add_slot(count);
  }

  // Returns the slot of its result. `label` is a tensor by which `explain` can name the layer.
  int add_step(Block step, const char* kind, PyObject* label = Py_None) {
    step.output = add_slot();
    labels_.push_back({kind, label});
    convolutions += bool(step.conv);
    return program_->blocks.emplace_back(std::move(step)).output;
  }

  // Whether ending here would cost no fusion, and no memory for the backward pass.
  bool ends_with_block() const {
    const std::vector<Block>& steps = program_->blocks;
    if (steps.size() < 2 || !steps.back().relu) return false;
    return !modes.with_grad || steps[steps.size() - 2].residual != kNone;
  }

  void add_result(PyObject* pending) { results_.emplace_back(Py_NewRef(pending)); }

  // One of the latest results that nothing else holds, or null.
  Owned dropped_result() const {
    const auto end = results_.rbegin() + std::min<size_t>(results_.size(), 8);
    const auto found = std::find_if(results_.rbegin(), end, is_dropped);
    return Owned(found == end ? nullptr : Py_NewRef(found->get()));
  }

  // For a norm of torch's on sites whose rows are not known yet. `counter` may be None.
  void check_batch(PyObject* sites, PyObject* counter) {
    batch_checks_.emplace_back(find_set(sites), Py_NewRef(counter));
  }

  int find_set(PyObject* sites) const {
    for (int set = int(sets_.size()) - 1; set >= 0; --set) {
      if (sets_[set].sites.is(sites)) return set;
    }
    return kNone;
  }

  int64_t rows_of(int set) const { return sets_[set].rows; }  // kNone until it is derived

  int add_set(PyObject* sites, const SitesFacts& facts) {
    if (facts.words.get() == Py_None) unchecked_.emplace_back(Py_NewRef(sites));
    program_->sets.push_back({add_slot(facts.coords.get()), count_slot(facts.count.get()),
                              add_slot(facts.words.get()), facts.is_sorted, kNone, Ints(),
                              facts.shape, facts.batch_size});
    sets_.push_back({WeakObject(sites), facts.rows});
    return int(sets_.size()) - 1;
  }

  int add_derived_set(PyObject* sites, int source, const Ints& window, const Ints& clip) {
    program_->sets.push_back(
        {add_slot(), add_slot(), add_slot(), true, source, window, clip, kNone});
    sets_.push_back({WeakObject(sites), kNone});
    return int(sets_.size()) - 1;
  }

  int find_map(int inputs, int outputs, const Ints& window, bool transposed) const {
    for (int number = int(program_->maps.size()) - 1; number >= 0; --number) {
      const KernelMap& map = program_->maps[number];
      if (map.inputs == inputs && map.outputs == outputs && map.transposed == transposed &&
          std::equal(window.values, window.values + window.size, map.window.values))
        return number;
    }
    return kNone;
  }

  // `kernel_map` has the fields of a geometry.KernelMap.
  int add_map(KernelMap map, PyObject* kernel_map, PyObject* table) {
    map.table = add_slot(table);
    map.reverse_table = add_slot();
    program_->maps.push_back(map);
    maps_.push_back({Owned(Py_NewRef(PyTuple_GetItem(kernel_map, 2))),
                     Owned(Py_NewRef(modes.with_grad ? kernel_map : Py_None))});
    return int(maps_.size()) - 1;
  }

  // The fields of `Recorded` in engine/run.py. `slot_of` gives a pending tensor's slot.
  template <typename SlotOf>
  Owned finish(SlotOf&& slot_of) {
    program_->is_wanted.resize(slots_.size());
    program_->needs_grad.resize(slots_.size());
    if (modes.with_grad) mark_gradients();
    const Owned results = new_list();
    for (const Owned& result : results_) {
      if (!is_dropped(result)) append(results, "Oi", result.get(), want(slot_of(result.get())));
    }
    results_.clear();  // the dropped ones hold their sites
    const Owned batches = new_list();
    for (const auto& [set, counter] : batch_checks_) append(batches, "iO", set, counter.get());
    const Owned sets = new_sets(), tables = new_tables(), maps = backward_maps();
    const Owned labels = to_list(labels_, [](const Label& label) {
      return Py_BuildValue("sN", label.kind, PyLong_FromVoidPtr(label.tensor));
    });
    const Owned edits = new_list();
    for (const auto& [slot, count] : edits_) append(edits, "iL", slot, (long long)count);
    const auto hand_over = [](Owned& object) { return object.release(); };
    return owned(Py_BuildValue(
        "N(iNNN)NOOOONNOOO", to_capsule(std::move(program_)).release(), modes.device,
        PyBool_FromLong(modes.with_grad), PyBool_FromLong(modes.in_inference),
        PyLong_FromVoidPtr(modes.stream), to_list(slots_, hand_over).release(), results.get(),
        sets.get(), tables.get(), maps.get(), to_list(counts_, PyLong_FromLong).release(),
        to_list(unchecked_, hand_over).release(), labels.get(), edits.get(), batches.get()));
  }

 private:
  struct Set {
    WeakObject sites;
    int64_t rows;
  };
  struct Map {
    Owned window, for_backward;
  };
  struct Label {
    const char* kind;
    PyObject* tensor;  // only its address is used
  };

  static bool is_dropped(const Owned& result) { return Py_REFCNT(result.get()) == 1; }
  static Owned new_list() { return owned(PyList_New(0)); }

  template <typename... Values>
  static void append(const Owned& list, const char* format, Values... values) {
    checked(PyList_Append(list.get(), owned(Py_BuildValue(format, values...)).get()));
  }

  int want(int slot) {
    program_->is_wanted[slot] = true;
    return slot;
  }

  void mark_gradients() {
    static PyObject* const requires_grad = interned("requires_grad");
    for (const Block& step : program_->blocks) {
      step.for_each_read([&](int slot) {
        if (PyObject* tensor = slots_[slot].get(); tensor != Py_None)
          program_->needs_grad[slot] =
              owned(PyObject_GetAttr(tensor, requires_grad)).get() == Py_True;
      });
    }
  }

  // Those that the run will index and that are still in use.
  Owned new_sets() {
    Owned found = new_list();
    for (int number = 0; number < int(sets_.size()); ++number) {
      const VoxelSet& set = program_->sets[number];
      const Owned sites = sets_[number].sites.get();
      if (sites.get() != Py_None && slots_[set.index].get() == Py_None)
        append(found, "Oiiii", sites.get(), number, want(set.coords), want(set.index),
               int(set.is_sorted));
    }
    return found;
  }

  Owned new_tables() {
    Owned found = new_list();
    for (size_t number = 0; number < maps_.size(); ++number) {
      const KernelMap& map = program_->maps[number];
      const Owned inputs = sets_[map.inputs].sites.get(), outputs = sets_[map.outputs].sites.get();
      if (inputs.get() == Py_None || outputs.get() == Py_None || slots_[map.table].get() != Py_None)
        continue;
      append(found, "OOOOi", inputs.get(), outputs.get(), maps_[number].window.get(),
             map.transposed ? Py_True : Py_False, want(map.table));
    }
    return found;
  }

  Owned backward_maps() const {
    Owned found = new_list();
    for (size_t number = 0; number < maps_.size() && modes.with_grad; ++number) {
      const KernelMap& map = program_->maps[number];
      append(found, "Oii", maps_[number].for_backward.get(), map.table, map.reverse_table);
    }
    return found;
  }

  std::unique_ptr<Program> program_;
  std::vector<Owned> slots_, unchecked_, results_;
  std::unordered_map<PyObject*, int> inputs_;
  std::vector<std::pair<int, int64_t>> edits_;
  std::vector<int> counts_;
  std::vector<Set> sets_;
  std::vector<Map> maps_;
  std::vector<std::pair<int, Owned>> batch_checks_;
  std::vector<Label> labels_;
};

}  // namespace ts3d::engine
