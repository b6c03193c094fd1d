// The Python binding. It uses the stable ABI and no torch headers: Python checks and allocates, and this reads
// addresses.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <map>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "binding/call.h"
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
    static const std::map<std::string, Dtype> named = {{"torch.float32", Dtype::float32},
                                                       {"torch.bfloat16", Dtype::bfloat16},
                                                       {"torch.float16", Dtype::float16},
                                                       {"torch.float64", Dtype::float64},
                                                       {"torch.complex64", Dtype::complex64},
                                                       {"torch.complex128", Dtype::complex128}};
    PyObject* const name = PyObject_Str(object);
    if (!name) throw PythonError{};
    const auto found = named.find(text_of(name));
    Py_DECREF(name), Py_INCREF(object);
    return seen[object] = found == named.end() ? Dtype::other : found->second;
}

// An empty tensor gets an address too, so that it still counts as present.
void read_tensor(PyObject* tensor, Call::Entry& entry) {
    alignas(64) static char nothing[64];
    void* const address =
        reinterpret_cast<void*>(take_integer(PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr)));
    entry.bytes = take_integer(PyObject_GetAttr(tensor, nbytes_name));
    if (!address && entry.bytes) {
        PyErr_SetString(PyExc_RuntimeError, "a tensor has a shape but no memory; gather or materialise it first");
        throw PythonError{};
    }
    entry.address = address ? address : nothing;
    PyObject* const dtype = PyObject_GetAttr(tensor, dtype_name);
    if (!dtype) throw PythonError{};
    entry.dtype = dtype_of(dtype);
    Py_DECREF(dtype);
}

void read_layout(PyObject* tuple, Call::Layout& layout) {
    long long steps[3];
    int conjugated;
    if (!PyArg_ParseTuple(tuple, "LLLp", steps, steps + 1, steps + 2, &conjugated)) throw PythonError{};
    layout = {{steps[0], steps[1], steps[2]}, conjugated != 0};
}

// The texts stay the dictionary's, which outlives the call.
void read_entries(PyObject* values, Call& call) {
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(values, &position, &name, &value);) {
        if (call.count == Call::CAPACITY) {
            PyErr_SetString(PyExc_ValueError, "a call has too many names");
            throw PythonError{};
        }
        Call::Entry& entry = call.entries[call.count++] = {text_of(name), "", 0, 0, nullptr, 0, Dtype::other, {}};
        if (PyLong_Check(value)) entry.number = double(entry.integer = PyLong_AsLongLong(value));
        else if (PyFloat_CheckExact(value)) entry.number = PyFloat_AsDouble(value);
        else if (PyUnicode_Check(value)) entry.text = text_of(value);
        else if (PyTuple_Check(value)) read_layout(value, entry.layout);
        else if (value != Py_None) read_tensor(value, entry);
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

auto find_pass(int level, const char* operation, bool backward) {
    if (level < 0 || level >= level_count) {
        PyErr_SetString(PyExc_ValueError, "this CPU has no such SIMD level");
        throw PythonError{};
    }
    const Kernel* kernel = levels[level].kernels;
    while (kernel->name && std::strcmp(kernel->name, operation)) ++kernel;
    if (const auto pass = backward ? kernel->backward : kernel->forward) return pass;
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
        const auto pass = find_pass(level, operation, backward);
        read_entries(values, call);
        call.backward = backward;
        call.bfloat16 = has_bfloat16 && level == 0 && call.is("precision", "bfloat16");
        const WithoutGil unlocked;
        pass(call);
    });
}

// Even on a few numbers, the same test in torch costs as much as the rest of a small call.
template <class Word>
PyObject* all_below(PyObject*, PyObject* arguments) {
    PyObject* tensor;
    unsigned long long limit;
    if (!PyArg_ParseTuple(arguments, "OK", &tensor, &limit)) return nullptr;
    Word outside = 0;
    PyObject* const done = guarded([&] {
        Call::Entry entry{};
        read_tensor(tensor, entry);
        const Word *const words = static_cast<const Word*>(entry.address), bound = Word(limit);
        const Index count = entry.bytes / sizeof(Word);
        Index i = 0;
        for (; i + 16 <= count; i += 16)  // a fixed count, which the compiler takes as vectors
            for (int k = 0; k < 16; ++k) outside |= words[i + k] >= bound;
        for (; i < count; ++i) outside |= words[i] >= bound;
    });
    Py_XDECREF(done);
    return done ? PyBool_FromLong(!outside) : nullptr;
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
    {"operations", operation_names, METH_NOARGS, "Name the operations that have kernels."},
    {"bits_below", all_below<std::uint32_t>, METH_VARARGS,
     "Say whether the bits of contiguous float32 are all below a limit."},
    {"ids_below", all_below<std::uint64_t>, METH_VARARGS, "Say whether contiguous int64 all lie in range(limit)."},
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
