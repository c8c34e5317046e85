// Package peer is the gRPC contract between nodes, and the code generated from
// it. It is private to remotedram, and may change between releases.
package peer
