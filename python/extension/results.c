// Turns the library's results and statuses into Python's objects and exceptions.

#include "core.h"

static PyObject *error_of, *error_of_op;

// An Info is a frozen dataclass, whose constructor would take longer than a small get. So its slots are set directly.
static const char *const field_names[] = {"size", "generation", "meta", "expires", "pinned"};
enum { FIELD_COUNT = sizeof field_names / sizeof *field_names };
static PyObject *info_type, *fields[FIELD_COUNT];
static descrsetfunc set_field;

static PyObject *import_name(const char *module_name, const char *name) {
  PyObject *module = PyImport_ImportModule(module_name);
  if (module == NULL) return NULL;
  PyObject *found = PyObject_GetAttrString(module, name);
  Py_DECREF(module);
  return found;
}

int import_result_types(void) {
  error_of = import_name("remotedram._errors", "error_of");
  if (error_of == NULL) return -1;
  error_of_op = import_name("remotedram._errors", "error_of_op");
  if (error_of_op == NULL) return -1;
  info_type = import_name("remotedram._info", "Info");
  if (info_type == NULL) return -1;
  for (int i = 0; i < FIELD_COUNT; i++) {
    fields[i] = PyObject_GetAttrString(info_type, field_names[i]);
    if (fields[i] == NULL) return -1;
  }
  set_field = (descrsetfunc)PyType_GetSlot(Py_TYPE(fields[0]), Py_tp_descr_set);
  return 0;
}

PyObject *text_of(const char *message) { return PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace"); }

static PyObject *raise_instance(PyObject *error) {
  if (error == NULL) return NULL;
  PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_DECREF(error);
  return NULL;
}

PyObject *raise_message(rdram_status status, const char *message) {
  return raise_instance(PyObject_CallFunction(error_of, "iN", status, text_of(message)));
}

PyObject *raise_status(rdram_status status) { return raise_message(status, library.rdram_last_error()); }

PyObject *raise_for_op(const rdram_op *op, PyObject *key) {
  // The message comes first: making an Info may collect garbage, whose release would replace it.
  PyObject *message = text_of(library.rdram_last_error());
  if (message == NULL) return NULL;
  return raise_instance(PyObject_CallFunction(error_of_op, "IOiNN", op->verb, key, op->result.status, message, info_of(op)));
}

PyObject *generation_of(const rdram_generation *generation) {
  return PyBytes_FromStringAndSize((const char *)generation->bytes, sizeof generation->bytes);
}

static PyObject *bytes_of(rdram_bytes bytes) { return PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size); }

static PyObject *new_info(uint64_t size, const rdram_generation *generation, rdram_bytes meta, int64_t expires_ms, bool pinned) {
  PyObject *info = PyType_GenericAlloc((PyTypeObject *)info_type, 0);
  if (info == NULL) return NULL;
  PyObject *values[FIELD_COUNT] = {
      PyLong_FromUnsignedLongLong(size),
      generation_of(generation),
      bytes_of(meta),
      expires_ms == 0 ? Py_NewRef(Py_None) : PyFloat_FromDouble((double)expires_ms / 1000),
      Py_NewRef(pinned ? Py_True : Py_False),
  };
  for (int i = 0; i < FIELD_COUNT; i++) {
    if (info != NULL && (values[i] == NULL || set_field(fields[i], info, values[i]) < 0)) Py_CLEAR(info);
    Py_XDECREF(values[i]);
  }
  return info;
}

PyObject *info_of(const rdram_op *op) {
  static const rdram_generation none;
  const rdram_result *result = &op->result;
  if (memcmp(&result->generation, &none, sizeof none) == 0) Py_RETURN_NONE;
  rdram_bytes meta = {op->meta, result->meta_size < op->meta_size ? result->meta_size : op->meta_size};
  return new_info(result->value_size, &result->generation, meta, result->expires_ms, result->pinned);
}

static PyObject *entry_of(const rdram_entry *entry) {
  PyObject *key = PyUnicode_DecodeUTF8(entry->key.data, (Py_ssize_t)entry->key.size, "surrogateescape");
  if (key == NULL) return NULL;
  if (entry->is_prefix) return Py_BuildValue("NO", key, Py_None);
  return Py_BuildValue("NN", key, new_info(entry->value_size, &entry->generation, entry->meta, entry->expires_ms, entry->pinned));
}

PyObject *page_of(const rdram_page *page) {
  PyObject *entries = PyList_New((Py_ssize_t)page->count);
  for (size_t i = 0; entries != NULL && i < page->count; i++) {
    PyObject *entry = entry_of(&page->entries[i]);
    if (entry == NULL || PyList_SetItem(entries, (Py_ssize_t)i, entry) < 0) Py_CLEAR(entries);
  }
  return entries == NULL ? NULL : Py_BuildValue("NN", entries, bytes_of(page->next));
}
