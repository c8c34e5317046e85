#include "core.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "remotedram._core", .m_size = -1};

// The module keeps the type alive.
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
  PyObject *type = PyType_FromSpec(spec);
  if (type == NULL) return NULL;
  int failed = PyModule_AddType(module, (PyTypeObject *)type);
  Py_DECREF(type);
  return failed ? NULL : (PyTypeObject *)type;
}

static int fill(PyObject *module) {
  PyMethodDef *tables[] = {library_functions, borrow_functions, group_functions, block_functions, dlpack_functions};
  for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
    if (PyModule_AddFunctions(module, tables[i]) < 0) return -1;
  }
  handle_type = add_type(module, &handle_spec);
  if (handle_type == NULL) return -1;
  batch_type = add_type(module, &batch_spec);
  if (batch_type == NULL || add_type(module, &queue_spec) == NULL || add_type(module, &shortcut_spec) == NULL) return -1;
  return import_result_types() < 0 ? -1 : watch_for_fork();
}

PyMODINIT_FUNC PyInit__core(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module != NULL && fill(module) < 0) Py_CLEAR(module);
  return module;
}
