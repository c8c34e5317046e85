// Package nohooks stops UCX from patching libc's memory calls as it loads. The patching takes 0.4 s in UCX 1.22, and
// serves only UCX's registration cache, which remotedram turns off. Import the package for this side effect. It uses
// .preinit_array, so it cannot be linked into a shared library. It has no Go code and no locks.
package nohooks
