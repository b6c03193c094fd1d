// The Python module. It uses the stable ABI and no torch headers: Python checks and allocates the tensors, and this
// only reads their addresses.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <map>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "binding/call.h"
#include "binding/program.h"
#include "index.h"

namespace qlayers {
namespace {

struct Level {
    const char* name;
    const Kernel* kernels;
};

// Fastest first, and only those that this CPU has.
Level levels[3];
int level_count = 0;
bool has_bfloat16 = false;

void find_levels() {
    level_count = 0;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        levels[level_count++] = {"avx512", avx512::kernels};
        // GCC 9 does not know "avx512bf16", which is bit 5 of EAX in leaf 7, subleaf 1.
        unsigned eax = 0, ebx, ecx, edx;
        has_bfloat16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
    }
    if (has_avx2) levels[level_count++] = {"avx2", avx2::kernels};
    levels[level_count++] = {"sse2", baseline::kernels};
#elif defined(__aarch64__)
    levels[level_count++] = {"neon", baseline::kernels};
#else
    levels[level_count++] = {"generic", baseline::kernels};
#endif
}

PyObject *data_ptr_name, *nbytes_name, *dtype_name;

struct PythonError {};

Index take_integer(PyObject* owned) {
    if (!owned) throw PythonError{};
    const Index value = PyLong_AsLongLong(owned);
    Py_DECREF(owned);
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
}

const char* text_of(PyObject* string) {
    const char* const text = PyUnicode_AsUTF8AndSize(string, nullptr);
    if (!text) throw PythonError{};
    return text;
}

// torch has one object for each dtype, so its name is read once. Each thread has its own table, as there may be no GIL.
Dtype dtype_of(PyObject* object) {
    static thread_local std::map<PyObject*, Dtype> seen;
    if (const auto found = seen.find(object); found != seen.end()) return found->second;
    static const std::map<std::string, Dtype> named = {
        {"torch.float32", Dtype::float32},     {"torch.bfloat16", Dtype::bfloat16},
        {"torch.float16", Dtype::float16},     {"torch.float64", Dtype::float64},
        {"torch.complex64", Dtype::complex64}, {"torch.complex128", Dtype::complex128},
        {"torch.int64", Dtype::int64},         {"torch.bool", Dtype::boolean}};
    PyObject* const name = PyObject_Str(object);
    if (!name) throw PythonError{};
    const auto found = named.find(text_of(name));
    Py_DECREF(name), Py_INCREF(object);
    return seen[object] = found == named.end() ? Dtype::other : found->second;
}

// An empty tensor gets an address too, so that it still counts as present.
void* address_of(PyObject* tensor, Index bytes) {
    alignas(64) static char nothing[64];
    const Index address = take_integer(PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr));
    if (!address && bytes) {
        PyErr_SetString(PyExc_RuntimeError, "a tensor has a shape but no memory; gather or materialise it first");
        throw PythonError{};
    }
    return address ? reinterpret_cast<void*>(address) : nothing;
}

void read_tensor(PyObject* tensor, Call::Entry& entry) {
    entry.bytes = take_integer(PyObject_GetAttr(tensor, nbytes_name));
    entry.address = address_of(tensor, entry.bytes);
    PyObject* const dtype = PyObject_GetAttr(tensor, dtype_name);
    if (!dtype) throw PythonError{};
    entry.dtype = dtype_of(dtype);
    Py_DECREF(dtype);
}

Index item_of(PyObject* tuple, Py_ssize_t position) {
    PyObject* const item = PyTuple_GetItem(tuple, position);
    return Py_XINCREF(item), take_integer(item);
}

// The call borrows the dictionary's strings, and `tuples` owns the ints of each tuple.
void read_entries(PyObject* values, Call& call, std::deque<std::vector<Index>>& tuples) {
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(values, &position, &name, &value);) {
        if (call.count == Call::CAPACITY) {
            PyErr_SetString(PyExc_ValueError, "a call has too many names");
            throw PythonError{};
        }
        Call::Entry& entry = call.entries[call.count++] = {text_of(name), "", 0, 0, nullptr, 0, Dtype::other};
        if (PyLong_Check(value)) {
            entry.number = double(entry.integer = PyLong_AsLongLong(value));
        } else if (PyFloat_Check(value)) {
            entry.number = PyFloat_AsDouble(value);
        } else if (PyUnicode_Check(value)) {
            entry.text = text_of(value);
        } else if (PyTuple_Check(value)) {
            std::vector<Index>& items = tuples.emplace_back();
            for (Py_ssize_t i = 0; i < PyTuple_Size(value); ++i) items.push_back(item_of(value, i));
            entry.address = items.data();
        } else if (value != Py_None) {
            read_tensor(value, entry);
        }
    }
    if (PyErr_Occurred()) throw PythonError{};
}

class WithoutGil {
  public:
    ~WithoutGil() { PyEval_RestoreThread(state_); }

  private:
    PyThreadState* state_ = PyEval_SaveThread();
};

// Runs the body and turns what it throws into a Python exception.
template <class Body>
PyObject* guarded(const Body& body) {
    try {
        body();
    } catch (const PythonError&) {
        return nullptr;
    } catch (const MissingName& error) {
        return PyErr_Format(PyExc_KeyError, "a C++ kernel asks for %s%s, which its record lacks", error.name,
                            error.suffix);
    } catch (const BadOffsets&) {
        return PyErr_Format(PyExc_ValueError, "offsets must start at zero, never fall and not pass the tokens' number");
    } catch (const IdOutOfRange& error) {
        return PyErr_Format(PyExc_IndexError, "ids must be at least 0 and below num_embeddings, %lld, got %lld",
                            static_cast<long long>(error.rows), static_cast<long long>(error.id));
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    } catch (const OutOfMemory& error) {
        return PyErr_Format(PyExc_MemoryError,
                            "qlayers cannot allocate %lld bytes of scratch memory; use a smaller batch",
                            static_cast<long long>(std::min(error.bytes, 9e18)));
    }
    Py_RETURN_NONE;
}

const Kernel* kernels_of(int level) {
    if (level >= 0 && level < level_count) return levels[level].kernels;
    PyErr_SetString(PyExc_ValueError, "this CPU has no such SIMD level");
    throw PythonError{};
}

// The operation's index, which is the same in every level's table of kernels.
int find_kernel(const char* operation, bool backward) {
    const Kernel* const kernels = kernels_of(0);
    int row = 0;
    while (kernels[row].name && std::strcmp(kernels[row].name, operation)) ++row;
    if (backward ? kernels[row].backward : kernels[row].forward) return row;
    PyErr_Format(PyExc_NotImplementedError, "C++ has no such pass of %s", operation);
    throw PythonError{};
}

PyObject* run(PyObject*, PyObject* arguments) {
    Call call;
    int level, backward;
    const char* operation;
    PyObject* values;
    if (!PyArg_ParseTuple(arguments, "iispO!", &level, &call.threads, &operation, &backward, &PyDict_Type, &values))
        return nullptr;
    return guarded([&] {
        const Kernel& kernel = kernels_of(level)[find_kernel(operation, backward)];
        std::deque<std::vector<Index>> tuples;
        read_entries(values, call, tuples);
        call.backward = backward;
        call.bfloat16 = has_bfloat16 && level == 0 && call.is("precision", "bfloat16");
        const WithoutGil unlocked;
        (backward ? kernel.backward : kernel.forward)(call);
    });
}

// A stage is (operation, backward, constants, sizes, buffers). The last two give, by name, (place in the table of
// sizes, length of a tuple or -1) and (block, dtype).
Program::Stage read_stage(PyObject* description, Program& program) {
    const char* operation;
    int backward;
    PyObject *constants, *sizes, *buffers, *name, *pair;
    if (!PyArg_ParseTuple(description, "spOOO", &operation, &backward, &constants, &sizes, &buffers))
        throw PythonError{};
    Call call;
    std::deque<std::vector<Index>> tuples;
    read_entries(constants, call, tuples);
    Program::Stage stage = {find_kernel(operation, backward), bool(backward), call.is("precision", "bfloat16"), {}, {}};
    stage.entries.assign(call.entries, call.entries + call.count);
    for (PyObject* const bound : {sizes, buffers}) {
        for (Py_ssize_t position = 0; PyDict_Next(bound, &position, &name, &pair);) {
            using Binding = Program::Binding;
            const auto kind = bound == buffers ? Binding::block : item_of(pair, 1) < 0 ? Binding::size : Binding::sizes;
            stage.bindings.push_back({kind, int(stage.entries.size()), item_of(pair, 0)});
            const Dtype dtype = bound == buffers ? dtype_of(PyTuple_GetItem(pair, 1)) : Dtype::other;
            stage.entries.push_back({text_of(name), "", 0, 0, nullptr, 0, dtype});
        }
    }
    if (stage.entries.size() > Call::CAPACITY) throw MissingName{"room for", " so many names"};
    for (Call::Entry& entry : stage.entries)
        entry.name = program.keep(entry.name), entry.text = program.keep(entry.text);
    return stage;
}

PyObject* compile(PyObject*, PyObject* arguments) {
    PyObject *stages, *bytes;
    long long tensors, packed, workspace;
    if (!PyArg_ParseTuple(arguments, "O!O!LLL", &PyTuple_Type, &stages, &PyTuple_Type, &bytes, &tensors, &packed,
                          &workspace))
        return nullptr;
    std::unique_ptr<Program> program;
    PyObject* const done = guarded([&] {
        program = std::make_unique<Program>();
        program->tensors = tensors, program->packed = packed, program->workspace = workspace;
        for (Py_ssize_t i = 0; i < PyTuple_Size(bytes); ++i) program->bytes.push_back(item_of(bytes, i));
        for (Py_ssize_t i = 0; i < PyTuple_Size(stages); ++i)
            program->stages.push_back(read_stage(PyTuple_GetItem(stages, i), *program));
        program->find_lifetimes();
    });
    Py_XDECREF(done);
    const auto destroy = [](PyObject* capsule) {
        delete static_cast<Program*>(PyCapsule_GetPointer(capsule, nullptr));
    };
    return done ? PyCapsule_New(program.release(), nullptr, destroy) : nullptr;
}

PyObject* execute(PyObject*, PyObject* arguments) {
    PyObject *capsule, *tensors;
    int level, threads;
    const char* table;
    Py_ssize_t table_bytes;
    if (!PyArg_ParseTuple(arguments, "Oiiy#O!", &capsule, &level, &threads, &table, &table_bytes, &PyTuple_Type,
                          &tensors))
        return nullptr;
    const auto* const program = static_cast<const Program*>(PyCapsule_GetPointer(capsule, nullptr));
    if (!program) return nullptr;
    if (PyTuple_Size(tensors) != program->tensors)
        return PyErr_Format(PyExc_ValueError, "a plan got other tensors than its own");
    return guarded([&] {
        const Kernel* const kernels = kernels_of(level);
        const Index* const sizes = reinterpret_cast<const Index*>(table);
        std::vector<void*> addresses(program->bytes.size());
        for (Index i = 0; i < program->tensors; ++i)
            addresses[i] = address_of(PyTuple_GetItem(tensors, i), sizes[program->bytes[i]]);
        const WithoutGil unlocked;
        program->run(kernels, threads, has_bfloat16 && level == 0, sizes, addresses);
    });
}

// A range check. In torch it would cost as much as the rest of a small call, even on a few numbers.
template <class Word>
PyObject* all_below(PyObject*, PyObject* arguments) {
    PyObject* tensor;
    unsigned long long limit;
    if (!PyArg_ParseTuple(arguments, "OK", &tensor, &limit)) return nullptr;
    Word outside = 0;
    PyObject* const done = guarded([&] {
        const Index bytes = take_integer(PyObject_GetAttr(tensor, nbytes_name)), count = bytes / sizeof(Word);
        const Word *const words = static_cast<const Word*>(address_of(tensor, bytes)), bound = Word(limit);
        Index i = 0;
        for (; i + 16 <= count; i += 16)  // the compiler vectorises a loop of fixed length
            for (int k = 0; k < 16; ++k) outside |= words[i + k] >= bound;
        for (; i < count; ++i) outside |= words[i] >= bound;
    });
    Py_XDECREF(done);
    return done ? PyBool_FromLong(!outside) : nullptr;
}

PyObject* longest_set(PyObject*, PyObject* arguments) {
    PyObject* tensor;
    long long tokens;
    if (!PyArg_ParseTuple(arguments, "OL", &tensor, &tokens)) return nullptr;
    Index longest = 0, shortest = 0;
    PyObject* const done = guarded([&] {
        Call::Entry entry{};
        read_tensor(tensor, entry);
        const Index *const offsets = static_cast<const Index*>(entry.address), sets = entry.bytes / sizeof(Index);
        if (sets && offsets[0]) shortest = -1;
        for (Index set = 0; set < sets && shortest >= 0; ++set) {
            const Index end = set + 1 < sets ? offsets[set + 1] : tokens;
            if (end < offsets[set]) shortest = -1;
            else longest = std::max(longest, end - offsets[set]);
        }
    });
    Py_XDECREF(done);
    return done ? PyLong_FromLongLong(shortest < 0 ? -1 : longest) : nullptr;
}

PyObject* share_threads(PyObject*, PyObject* address) {
    parallel_for = reinterpret_cast<ParallelFor>(PyLong_AsVoidPtr(address));
    if (PyErr_Occurred()) return nullptr;
    Py_RETURN_NONE;
}

PyObject* level_names(PyObject*, PyObject*) {
    PyObject* const names = PyTuple_New(level_count);
    for (int i = 0; names && i < level_count; ++i) PyTuple_SetItem(names, i, PyUnicode_FromString(levels[i].name));
    return names;
}

PyObject* operation_names(PyObject*, PyObject*) {
    int count = 0;
    while (baseline::kernels[count].name) ++count;
    PyObject* const names = PyTuple_New(count);
    for (int i = 0; names && i < count; ++i) PyTuple_SetItem(names, i, PyUnicode_FromString(baseline::kernels[i].name));
    return names;
}

PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "Run the forward or backward pass of an operation."},
    {"compile", compile, METH_VARARGS, "Make a program of the stages of one pass of a plan."},
    {"execute", execute, METH_VARARGS, "Run a program at given sizes on given tensors."},
    {"operations", operation_names, METH_NOARGS, "Name the operations that have kernels."},
    {"bits_below", all_below<std::uint32_t>, METH_VARARGS,
     "Say whether the bits of contiguous float32 are all below a limit."},
    {"ids_below", all_below<std::uint64_t>, METH_VARARGS, "Say whether contiguous int64 all lie in range(limit)."},
    {"longest_set", longest_set, METH_VARARGS, "Give the largest gap between offsets, or -1 if they are bad."},
    {"share_threads", share_threads, METH_O, "Take the address of torch_parallel_for."},
    {"levels", level_names, METH_NOARGS, "Name the SIMD levels that this CPU has, fastest first."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    "_qlayers_native",
    "The CPU kernels of qlayers.",
    -1,
    methods,
    nullptr,
    nullptr,
    nullptr,
    nullptr,
};

}  // namespace
}  // namespace qlayers

PyMODINIT_FUNC PyInit__qlayers_native() {
    using namespace qlayers;
    find_levels();
    data_ptr_name = PyUnicode_InternFromString("data_ptr");
    nbytes_name = PyUnicode_InternFromString("nbytes");
    dtype_name = PyUnicode_InternFromString("dtype");
    PyObject* module = data_ptr_name && nbytes_name && dtype_name ? PyModule_Create(&definition) : nullptr;
    if (module && PyModule_AddStringConstant(module, "SOURCE", QLAYERS_SOURCE) < 0) Py_CLEAR(module);
#if defined(Py_GIL_DISABLED)
    // Calls share no state that changes. Without this, the import would switch the GIL back on.
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}
