// Package nohooks keeps UCX from patching libc's memory calls as it loads. That
// takes UCX 1.22 0.4 s, and serves only its registration cache, which is off.
// Import it for this effect. It cannot be linked into a shared library.
package nohooks
