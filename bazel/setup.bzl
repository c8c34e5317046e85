"""The second of two steps in a WORKSPACE that builds remotedram. repositories.bzl is the first."""

load("@bazel_gazelle//:deps.bzl", "gazelle_dependencies", "go_repository")
load("@bazel_tools//tools/build_defs/repo:utils.bzl", "maybe")
load("@io_bazel_rules_go//go:deps.bzl", "go_register_toolchains", "go_rules_dependencies")
load("@remotedram_go_mod//:go_mod.bzl", "GO_SDK", "MODULES")

def remotedram_setup():
    """Declares the modules in go.mod and sets the Go rules up, except what the workspace has already."""

    # These come first, or the Go rules would declare older versions of some.
    for module in MODULES:
        maybe(
            go_repository,
            build_config = "@remotedram_go_mod//:gazelle_config",
            # Modules check their generated code in, and BUILD files of their own may need more rules.
            build_file_generation = "clean",
            build_file_proto_mode = "disable_global",
            **module
        )
    if not native.existing_rule("bazel_gazelle_go_repository_cache"):
        gazelle_dependencies(go_sdk = "go_sdk", go_repository_default_config = "@remotedram_go_mod//:gazelle_config")
    if not native.existing_rule("go_sdk"):
        go_rules_dependencies()
        go_register_toolchains(version = GO_SDK)
