workspace(name = "remotedram")

load("//bazel:repositories.bzl", "remotedram_repositories")

remotedram_repositories()

load("//bazel:setup.bzl", "remotedram_setup")

remotedram_setup()
