"""The first of two steps in a WORKSPACE that builds remotedram. setup.bzl is the second."""

load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")
load("@bazel_tools//tools/build_defs/repo:utils.bzl", "maybe")
load("//third_party/ucx:workspace.bzl", "ucx_repositories")
load(":go_mod.bzl", "go_mod")

RULES_GO_VERSION = "v0.60.0"
GAZELLE_VERSION = "v0.47.0"

def remotedram_repositories():
    """Declares the Go rules and UCX, except those that the workspace has already."""

    # Both checksums are those in the Bazel Central Registry.
    maybe(
        http_archive,
        name = "io_bazel_rules_go",
        sha256 = "86d3dc8f59d253524f933aaf2f3c05896cb0b605fc35b460c0b4b039996124c6",
        url = "https://github.com/bazel-contrib/rules_go/releases/download/{0}/rules_go-{0}.zip".format(RULES_GO_VERSION),
    )
    maybe(
        http_archive,
        name = "bazel_gazelle",
        sha256 = "675114d8b433d0a9f54d81171833be96ebc4113115664b791e6f204d58e93446",
        url = "https://github.com/bazel-contrib/bazel-gazelle/releases/download/{0}/bazel-gazelle-{0}.tar.gz".format(GAZELLE_VERSION),
    )
    go_mod(name = "remotedram_go_mod")
    ucx_repositories()
