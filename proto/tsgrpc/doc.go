// Package tsgrpc is the wire contract of TensorStore's tsgrpc_kvstore driver,
// which a node serves on its one port, and the code generated from it.
package tsgrpc
