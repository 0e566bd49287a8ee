/* A cached call of `Allreduce`, with no work for the interpreter. Python makes all other calls. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <stdint.h>

enum { DTYPE, NBYTES, IS_CPU, IS_CONTIGUOUS, IS_NEG, DATA_PTR, NAMES };
static const char *const spellings[NAMES] = {"dtype", "nbytes", "is_cpu", "is_contiguous", "is_neg",
                                             "data_ptr"};
static PyObject *names[NAMES];

static int is_true(PyObject *answer)
{
    Py_XDECREF(answer);
    return answer == Py_True;
}

static int is_false(PyObject *answer)
{
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* DLPack 1, through which newer versions of torch describe a tensor in one call. */
struct tensor {
    char *data;
    int32_t device, device_number, axes, type;
    const int64_t *shape, *strides;
    uint64_t offset;
};
struct exchange {
    uint32_t major, minor;
    void *others[4];
    int (*describe)(PyObject *, struct tensor *);
};
static const char EXCHANGE[] = "dlpack_exchange_api";
enum { HOST = 1 };

static void *address_in(const struct tensor *tensor)
{
    int64_t stride = 1;
    for (int axis = tensor->axes; axis--; stride *= tensor->shape[axis])
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride)
            return NULL;
    return tensor->device == HOST && tensor->data ? tensor->data + tensor->offset : NULL;
}

/* Of an array or a tensor that lies on the host in index order; otherwise NULL. */
static void *address_of(PyObject *data, PyObject *capsule)
{
    const int is_array = PyObject_CheckBuffer(data);
    if (!is_array && !is_false(PyObject_CallMethodObjArgs(data, names[IS_NEG], NULL)))
        return NULL; /* a negated view's memory holds other values than it stands for */
    const struct exchange *exchange =
        PyCapsule_IsValid(capsule, EXCHANGE) ? PyCapsule_GetPointer(capsule, EXCHANGE) : NULL;
    if (exchange && exchange->major == 1 && exchange->describe) {
        struct tensor tensor;
        return exchange->describe(data, &tensor) ? NULL : address_in(&tensor);
    }
    if (is_array) {
        Py_buffer view;
        if (PyObject_GetBuffer(data, &view, PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS))
            return NULL;
        void *address = (uintptr_t)view.buf % (uintptr_t)view.itemsize ? NULL : view.buf;
        PyBuffer_Release(&view);
        return address;
    }
    if (!is_true(PyObject_GetAttr(data, names[IS_CPU])) ||
        !is_true(PyObject_CallMethodObjArgs(data, names[IS_CONTIGUOUS], NULL)))
        return NULL;
    PyObject *number = PyObject_CallMethodObjArgs(data, names[DATA_PTR], NULL);
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return address;
}

/* enter(known, data, op) gives (entry, status), or None if it has done nothing.
 * `known` maps (type(data), data.dtype, data.nbytes, op) to (entry, &arb_run, &call, the type's
 * DLPack capsule or None). */
static PyObject *enter(PyObject *module, PyObject *const *given, Py_ssize_t count)
{
    (void)module, (void)count;
    PyObject *data = given[1], *dtype = PyObject_GetAttr(data, names[DTYPE]);
    PyObject *bytes = dtype ? PyObject_GetAttr(data, names[NBYTES]) : NULL;
    PyObject *key = bytes ? PyTuple_Pack(4, Py_TYPE(data), dtype, bytes, given[2]) : NULL;
    PyObject *found = key ? PyDict_GetItemWithError(given[0], key) : NULL;
    Py_XDECREF(dtype), Py_XDECREF(bytes), Py_XDECREF(key);
    void *address = found ? address_of(data, PyTuple_GetItem(found, 3)) : NULL;
    if (!address) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
            return NULL;
        PyErr_Clear(); /* Python will find the cause, and word it */
        Py_RETURN_NONE;
    }
    int (*run)(void *, void *, void *) = PyLong_AsVoidPtr(PyTuple_GetItem(found, 1));
    void *call = PyLong_AsVoidPtr(PyTuple_GetItem(found, 2));
    Py_INCREF(found); /* another thread may empty `known` if the group fails */
    PyThreadState *state = PyEval_SaveThread();
    const int status = run(call, address, address);
    PyEval_RestoreThread(state);
    PyObject *number = PyLong_FromLong(status);
    PyObject *result = number ? PyTuple_Pack(2, PyTuple_GetItem(found, 0), number) : NULL;
    Py_XDECREF(number), Py_DECREF(found);
    return result;
}

static PyMethodDef methods[] = {{"enter", (PyCFunction)(void (*)(void))enter, METH_FASTCALL, NULL},
                                {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_entry", .m_methods = methods};

PyMODINIT_FUNC PyInit__entry(void)
{
    for (int i = 0; i < NAMES; i++)
        if (!(names[i] = PyUnicode_InternFromString(spellings[i])))
            return NULL;
    return PyModule_Create(&module);
}
