"""The second of two steps in a WORKSPACE that builds remotedram. repositories.bzl is the first."""

load("@bazel_gazelle//:deps.bzl", "gazelle_dependencies", "go_repository")
load("@bazel_tools//tools/build_defs/repo:utils.bzl", "maybe")
load("@io_bazel_rules_go//go:deps.bzl", "go_register_toolchains", "go_rules_dependencies")
load("@remotedram_go_mod//:go_mod.bzl", "GO_SDK", "MODULES")

def remotedram_go_modules():
    """Declares the modules in go.mod. Call it before the Go rules declare older versions of some."""
    for module in MODULES:
        maybe(
            go_repository,
            build_config = "@remotedram_go_mod//:gazelle_config",
            # Modules check their generated code in, and BUILD files of their own may need more rules.
            build_file_generation = "clean",
            build_file_proto_mode = "disable_global",
            **module
        )

def remotedram_setup():
    """Declares the Go modules and sets the Go rules up, for a workspace that does not do so itself."""
    remotedram_go_modules()
    gazelle_dependencies(go_sdk = "go_sdk", go_repository_default_config = "@remotedram_go_mod//:gazelle_config")
    go_rules_dependencies()
    go_register_toolchains(version = GO_SDK)
