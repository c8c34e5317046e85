"""A C or C++ program that checks the library, under AddressSanitizer."""

def sanitized_binary(name, copts = [], **kwargs):
    native.cc_binary(
        name = name,
        copts = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Werror"] + copts,
        linkopts = ["-fsanitize=address,undefined"],
        visibility = ["//tests:__pkg__"],
        **kwargs
    )
