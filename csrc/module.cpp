// The Python binding. It uses the stable ABI and no torch headers: Python checks and allocates, and this reads
// addresses.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "runtime.h"

namespace qlayers {
namespace {

constexpr int INTERFACE = 1;  // qlayers/backends/native.py refuses a build whose number differs from its own

struct Level {
    const char* name;
    void (*run)(const Call&);
    void (*solve)(const jacobi::Job&, int threads);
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
        levels[level_count++] = {"avx512", avx512::run, avx512::solve};
        has_bfloat16 = __builtin_cpu_supports("avx512bf16");
    }
    if (has_avx2) levels[level_count++] = {"avx2", avx2::run, avx2::solve};
    levels[level_count++] = {"sse2", baseline::run, baseline::solve};
#elif defined(__aarch64__)
    levels[level_count++] = {"neon", baseline::run, baseline::solve};
#else
    levels[level_count++] = {"generic", baseline::run, baseline::solve};
#endif
}

PyObject *data_ptr_name, *nbytes_name;

struct PythonError {};

Index take_integer(PyObject* owned) {
    if (!owned) throw PythonError{};
    const Index value = PyLong_AsLongLong(owned);
    Py_DECREF(owned);
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
}

// Null for None alone: an empty tensor gets an address too, so that it still counts as present.
template <class T>
T* address_of(PyObject* tensor, bool output) {
    alignas(64) static char nothing[64];
    if (!tensor) throw PythonError{};
    if (tensor == Py_None) return nullptr;
    void* const address =
        reinterpret_cast<void*>(take_integer(PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr)));
    const Index bytes = output || !address ? take_integer(PyObject_GetAttr(tensor, nbytes_name)) : 0;
    if (!address && bytes) {
        PyErr_SetString(PyExc_RuntimeError, "a tensor has a shape but no memory; gather or materialise it first");
        throw PythonError{};
    }
    prefer_huge_pages(address, bytes);
    return static_cast<T*>(address ? address : nothing);
}

Operands operands_of(PyObject* tensors, bool output) {
    const auto item = [&](int index) { return PyTuple_GetItem(tensors, index); };
    return {address_of<void>(item(0), output),  address_of<void>(item(1), output), address_of<Index>(item(2), output),
            address_of<float>(item(3), output), address_of<bool>(item(4), output), address_of<float>(item(5), output)};
}

// Python has checked the ids, except in a traced graph, where its assert may run late or have been dropped.
void check_ids(const Call& call) {
    for (Index token = 0; call.in.ids && token < call.batch * call.tokens; ++token) {
        const Index id = call.in.ids[token];
        if ((id >= 0 && id < call.rows) || (call.in.mask && !call.in.mask[token])) continue;
        PyErr_Format(PyExc_IndexError, "ids must be at least 0 and below num_embeddings, %lld, got %lld",
                     static_cast<long long>(call.rows), static_cast<long long>(id));
        throw PythonError{};
    }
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
    } catch (const OutOfMemory& error) {
        return PyErr_Format(PyExc_MemoryError,
                            "qlayers cannot allocate %lld bytes of scratch memory; use a smaller batch",
                            static_cast<long long>(std::min(error.bytes, 9e18)));
    }
    Py_RETURN_NONE;
}

const Level& level_at(int index) {
    if (index >= 0 && index < level_count) return levels[index];
    PyErr_SetString(PyExc_ValueError, "this CPU has no such SIMD level");
    throw PythonError{};
}

PyObject* run(PyObject*, PyObject* arguments) {
    Call call{};
    int level, operation, weighting, dtype, bfloat16;
    long long sizes[5];
    PyObject *operands, *buffers, *upstream, *gradients;
    if (!PyArg_ParseTuple(arguments, "iiiiip(LLLLL)OOOO", &level, &call.threads, &operation, &weighting, &dtype,
                          &bfloat16, sizes, sizes + 1, sizes + 2, sizes + 3, sizes + 4, &operands, &buffers, &upstream,
                          &gradients))
        return nullptr;
    return guarded([&] {
        const Level& chosen = level_at(level);
        const bool forward = upstream == Py_None;
        call.operation = Operation(operation), call.weighting = Weighting(weighting), call.dtype = Dtype(dtype);
        call.bfloat16 = bfloat16 && has_bfloat16 && level == 0;
        call.batch = sizes[0], call.tokens = sizes[1], call.dim = sizes[2], call.rows = sizes[3],
        call.second_dim = sizes[4];
        call.in = operands_of(operands, false);
        call.result = address_of<float>(PyTuple_GetItem(buffers, 0), forward);
        call.norms = address_of<float>(PyTuple_GetItem(buffers, 1), forward);
        call.kept = address_of<float>(PyTuple_GetItem(buffers, 2), forward);
        call.upstream = address_of<float>(upstream, false);
        if (!forward) call.gradient = operands_of(gradients, true);
        check_ids(call);
        const WithoutGil unlocked;
        chosen.run(call);
    });
}

PyObject* solve(PyObject*, PyObject* arguments) {
    jacobi::Job job{};
    int level, threads, is_double;
    PyObject *input, *values, *matrices;
    if (!PyArg_ParseTuple(arguments, "iiipLLLOOO", &level, &threads, &job.kind, &is_double, &job.batch, &job.rows,
                          &job.columns, &input, &values, &matrices))
        return nullptr;
    return guarded([&] {
        const Level& chosen = level_at(level);
        job.is_double = is_double, job.input = address_of<void>(input, false);
        job.values = address_of<void>(values, true), job.matrices = address_of<void>(matrices, true);
        const WithoutGil unlocked;
        chosen.solve(job, threads);
    });
}

// Even on a few numbers, the same test in torch costs as much as the rest of a small call.
PyObject* any_sign_bit(PyObject*, PyObject* tensor) {
    std::uint32_t bits = 0;
    PyObject* const done = guarded([&] {
        const std::uint32_t* const values = address_of<std::uint32_t>(tensor, false);
        const Index count = take_integer(PyObject_GetAttr(tensor, nbytes_name)) / sizeof bits;
        for (Index i = 0; i < count; ++i) bits |= values[i];
    });
    Py_XDECREF(done);
    return done ? PyBool_FromLong(bits >> 31) : nullptr;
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

PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "Run the forward or backward pass of an operation."},
    {"solve", solve, METH_VARARGS, "Run a job of the Jacobi solver."},
    {"any_sign_bit", any_sign_bit, METH_O,
     "Say whether a contiguous float32 tensor has an entry with its sign bit set."},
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
    PyObject* module = data_ptr_name && nbytes_name ? PyModule_Create(&definition) : nullptr;
    if (module && PyModule_AddIntConstant(module, "INTERFACE", INTERFACE) < 0) Py_CLEAR(module);
    return module;
}
