"""Declares an installed librdram, for TensorStore's WORKSPACE."""

_BUILD = """
load("@rules_cc//cc:cc_library.bzl", "cc_library")

# The library is used where it is, since it finds UCX beside it.
cc_library(
    name = "rdram",
    hdrs = ["include/rdram.h"],
    includes = ["include"],
    linkopts = ["'-L{lib}'", "'-Wl,-rpath,{lib}'", "-lrdram"],
    visibility = ["//visibility:public"],
)
"""

def _rdram_repository(ctx):
    prefix = ctx.path(ctx.attr.prefix)
    if not prefix.get_child("include/rdram.h").exists:
        fail("No librdram in %s: run `make install PREFIX=%s` in remotedram." % (prefix, prefix))
    ctx.symlink(prefix.get_child("include/rdram.h"), "include/rdram.h")
    ctx.file("BUILD.bazel", _BUILD.format(lib = prefix.get_child("lib")))

rdram_repository = repository_rule(
    _rdram_repository,
    attrs = {"prefix": attr.string(mandatory = True, doc = "The absolute PREFIX of `make install`.")},
    local = True,
)
