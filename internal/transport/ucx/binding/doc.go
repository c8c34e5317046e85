// Package binding is the only code that calls UCX. It is empty without the build
// tag "ucx".
//
// UCX is given only memory that was registered here and that Go neither moves
// nor frees, because UCX's memory hooks cannot see Go's allocator. A [Link] is a
// worker with one endpoint. Destroying the worker ends every transfer on it in
// both directions, which is the fence that both ends rely on.
package binding
